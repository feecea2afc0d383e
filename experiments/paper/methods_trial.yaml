# The tuning of the trial of claim 2. Every method tries two rates with four values of its own
# settings, its defaults among them. trial.py runs the winners with other seeds than this one.
settings:
  dataset: cifar10
  arch: ResNet20
  n_epochs: 30
  goal_sparsity: 0.9
  test_interval: 30
  threads: 1
grid:
  learning_rate: ["(Linear, 0.05)", "(Linear, 0.1)"]
cases:
  - {strategy: BIMP, grid: {n_epochs_dense: [6, 12], n_phases: [1, 3]}}
  - {strategy: GMP, grid: {pruning_interval: [1, 3], allow_recovering: [False, True]}}
  - {strategy: DPF, grid: {pruning_interval: [1, 2, 3, 5]}}
  # The search for the penalty reads the sparsity alone, so it gives CS no further candidates. Its
  # start is extrapolated from methods_resnet20_tuning.yaml.
  - {strategy: CS, penalty: 3.5e-06, aim: True, grid: {beta_final: [200, 1000, 3000, 10000]}}
seeds: [3]
