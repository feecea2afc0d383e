# Claim 2's tuning on all of CIFAR-10, with one seed. Every method keeps its defaults and tries the
# same three rates, and a fourth if its best is at the edge. Many runs use bfloat16 to save time,
# and GMP's middle rate has both precisions.
settings:
  dataset: cifar10
  arch: ResNet20
  n_epochs: 10
  goal_sparsity: 0.9
  test_interval: 10
  threads: 1
cases:
  - grid:
      strategy: [BIMP, GMP]
      learning_rate: ["(Linear, 0.03)", "(Linear, 0.08)", "(Linear, 0.2)"]
  - {strategy: GMP, learning_rate: "(Linear, 0.08)", precision: bfloat16}
  - {grid: {strategy: [DPF, DNW, GSM, LC, STR]}, learning_rate: "(Linear, 0.08)"}
  - grid:
      strategy: [DPF, DNW, GSM, LC, STR]
      learning_rate: ["(Linear, 0.03)", "(Linear, 0.2)"]
    precision: bfloat16
  - {strategy: DNW, learning_rate: "(Linear, 0.5)", precision: bfloat16}
  - {strategy: STR, learning_rate: "(Linear, 0.012)", precision: bfloat16}
  # STR is steered to its sparsity. CS and DST search their penalty, from where trials led.
  - {strategy: CS, learning_rate: "(Linear, 0.03)", penalty: 5.6e-06, precision: bfloat16, aim: True}
  - {strategy: CS, learning_rate: "(Linear, 0.08)", penalty: 4.5e-06, precision: bfloat16, aim: True}
  - {strategy: CS, learning_rate: "(Linear, 0.2)", penalty: 3.5e-06, precision: bfloat16, aim: True}
  - {strategy: DST, learning_rate: "(Linear, 0.012)", penalty: 0.00033, precision: bfloat16, aim: True}
  - {strategy: DST, learning_rate: "(Linear, 0.03)", penalty: 0.00018, precision: bfloat16, aim: True}
  - {strategy: DST, learning_rate: "(Linear, 0.08)", penalty: 0.0001, precision: bfloat16, aim: True}
  # DST has no case at 0.2: it diverges with a penalty of 5e-05, and loses classes with its default.
seeds: [0]
