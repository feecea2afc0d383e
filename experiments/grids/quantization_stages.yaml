# Each stage of PTQ alone, after calibration. The source is trained here, since the paper's
# BatchNorm tuning assumes that the float model's statistics come from this data.
settings:
  strategy: PTQ
  dataset: cifar10
  arch: ResNet20
  n_epochs: 8
  learning_rate: (Linear, 0.1)
  placement: inputs
  pipeline: calibrate
  weight_bits: 3
  activation_bits: 3
  calibration_size: 500
  threads: 1
cases:
  - {bn_tuning_passes: 10}
  - {bn_tuning_passes: 10, bn_tuning_target: stored}
  - {bias_correction: ordered}
  - {tuning_steps: 200}
  - {tuning_steps: 200, tune: [biases, thresholds]}
  - {powell_evaluations: 60}
  - {adaquant: parallel, ranges_only: True, adaquant_steps: 30}
  - {adaquant: parallel, adaquant_steps: 200}
  - {adaquant: sequential, adaquant_steps: 200}
seeds: [0]
