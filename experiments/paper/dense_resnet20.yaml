# A ResNet-20 to tune the retraining on: unlike the public checkpoints, it has not seen the
# validation split.
settings:
  strategy: Dense
  dataset: cifar10
  preset: medium  # 30 epochs of a linear decay
  threads: 1
seeds: [0]
