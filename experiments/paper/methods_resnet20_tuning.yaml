# Claim 2's tuning on all of CIFAR-10, with one seed. Every method keeps its defaults and tries the
# same rates. CS and DST also need their penalty searched to reach the sparsity; STR is steered.
settings:
  dataset: cifar10
  arch: ResNet20
  n_epochs: 10
  goal_sparsity: 0.9
  test_interval: 10
  threads: 1
grid:
  learning_rate: ["(Linear, 0.03)", "(Linear, 0.08)", "(Linear, 0.2)"]
cases:
  - {grid: {strategy: [BIMP, GMP, DPF, DNW, GSM, LC, STR]}}
  - {grid: {strategy: [CS, DST]}, aim: True}
seeds: [0]
