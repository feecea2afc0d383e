# Claim 1 on the paper's CIFAR-10 network, trained elsewhere (akamaster/pytorch_resnet_cifar10),
# pruned once and retrained for five epochs. LRW is left out: the last five epochs of that training
# had FT's rate.
settings:
  strategy: IMP
  dataset: cifar10
  arch: ResNet56
  checkpoint: data/checkpoints/resnet56-4bfd9763.th
  # How that file was trained.
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  n_epochs: 200
  learning_rate: (MultiStepLR, 0.1, [100|150], 0.1)
  weight_decay: 1e-4
  goal_sparsity: 0.9
  n_epochs_per_phase: 5
  test_interval: 5  # that file has seen the validation images, so their accuracy says little
  threads: 1
grid:
  retrain_schedule: [FT, SLR, CLR, LLR, ALLR]
seeds: [0]
