# What each stage of PTQ adds, on a ResNet-20 trained elsewhere (akamaster/pytorch_resnet_cifar10).
# A seed chooses the calibration images and their order; the source is one file.
settings:
  strategy: PTQ
  dataset: cifar10
  arch: ResNet20
  checkpoint: data/checkpoints/resnet20-12fca82f.th
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  placement: inputs
  threads: 1
cases:
  - {weight_bits: 4, activation_bits: 4}
  - {weight_bits: 3, activation_bits: 3}
  - {weight_bits: 8, activation_bits: 8}
seeds: [0]
