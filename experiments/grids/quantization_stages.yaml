# Each stage of PTQ alone, after calibration. The source is trained here, since BatchNorm tuning
# assumes that the float model's statistics fit the data.
settings:
  strategy: PTQ
  dataset: cifar10
  arch: ResNet20
  n_epochs: 8
  learning_rate: (Linear, 0.1)
  placement: inputs
  pipeline: calibrate
  threads: 1
cases:
  - &four {weight_bits: 4, activation_bits: 4}
  - &three {weight_bits: 3, activation_bits: 3}
  - {<<: *four, bn_tuning_passes: 10}
  - {<<: *three, bn_tuning_passes: 10}
  - {<<: *four, bias_correction: ordered}
  - {<<: *three, bias_correction: ordered}
  - {<<: *four, tuning_steps: 400}
  - {<<: *three, tuning_steps: 400}
  - {<<: *four, tuning_steps: 400, tune: [biases, thresholds]}
  - {<<: *three, tuning_steps: 400, tune: [biases, thresholds]}
  - {<<: *four, powell_evaluations: 60}
  - {<<: *three, powell_evaluations: 60}
  - {<<: *four, adaquant: parallel, ranges_only: True, adaquant_steps: 30}
  - {<<: *three, adaquant: parallel, ranges_only: True, adaquant_steps: 30}
  - {<<: *four, adaquant: parallel, adaquant_steps: 400}
  - {<<: *three, adaquant: parallel, adaquant_steps: 400}
  - {<<: *four, adaquant: sequential, adaquant_steps: 400}
  - {<<: *three, adaquant: sequential, adaquant_steps: 400}
seeds: [0]
