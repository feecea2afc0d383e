# Lottery tickets (Frankle and Carbin, 2019). Each round prunes a fifth of each layer's remaining
# weights, rewinds the others, and repeats the whole training.
settings:
  strategy: IMP
  dataset: fashion_mnist
  n_epochs: 10
  n_epochs_per_phase: 10
  retrain_schedule: LRW  # for as many epochs as the training had, it replays all the rates
  allocation: uniform  # one ranking can empty the layer with the smallest initial weights
  rewind_epoch: 0
  reinit_control: True
  n_phases: 20
  goal_sparsity: 0.98847078  # 1 - 0.8 ** 20
  test_interval: 10
  threads: 1
seeds: [0, 1, 2]
