# How near 18 epochs come to iterative rate rewinding, which loses nothing at this sparsity in 1,820
# (Renda et al., arXiv 2003.02389). Nothing was tuned on this model
# (akamaster/pytorch_resnet_cifar10).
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
  goal_sparsity: 0.89
  test_interval: 18  # that file has seen the validation images, so their accuracy says little
  threads: 1
cases:
  - {retrain_schedule: LLR, n_epochs_per_phase: 18}
  # The teacher's pass adds a third to a step, so 13 epochs with it cost about as much as 18 without.
  # The rate is the best of recipe_search.sh, and the error allocation gained nothing in equal_time.sh.
  - {recipe: fast, allocation: global, retrain_schedule_init: 0.01, n_epochs_per_phase: 13}
seeds: [0]
