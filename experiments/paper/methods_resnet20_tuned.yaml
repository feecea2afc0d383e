# Claim 2 on all of CIFAR-10, with the rates that methods_resnet20_tuning.yaml chose by validation.
# There, DPF and STR were the nearest to BIMP, and CS and GMP were the best.
settings:
  dataset: cifar10
  arch: ResNet20
  n_epochs: 10
  goal_sparsity: 0.9
  precision: bfloat16
  test_interval: 10
  threads: 1
cases:
  - {grid: {strategy: [BIMP, DPF, GMP]}, learning_rate: "(Linear, 0.08)"}
  - {strategy: STR, learning_rate: "(Linear, 0.03)"}
  - {strategy: CS, learning_rate: "(Linear, 0.08)", penalty: 4.5e-06}
seeds: [0, 1, 2]
