# Every method on a convolutional network, at its defaults and untuned. STR, CS and DST land at
# whatever sparsity their defaults give. --limit_train and --n_epochs scale it up.
settings:
  dataset: cifar10
  preset: quick
  limit_train: 2000
  limit_test: 1000
  threads: 1
grid:
  strategy: [Dense, BIMP, GMP, DPF, DNW, GSM, LC, STR, CS, DST]
seeds: [0]
