# Claim 1 where LRW differs from FT: the retraining is longer than the training's last plateau, so
# LRW rewinds into the one before. For the public ResNet-20 that would take over 50 epochs, so each
# seed trains a source of its own for six, with the usual drops at half and three quarters.
settings:
  strategy: IMP
  dataset: cifar10
  arch: ResNet20
  n_epochs: 6
  learning_rate: (MultiStepLR, 0.1, [3|4.5], 0.1)
  weight_decay: 1e-4
  goal_sparsity: 0.9
  n_epochs_per_phase: 2
  threads: 1
grid:
  retrain_schedule: [FT, LRW, SLR, CLR, LLR, ALLR]
seeds: [0, 1, 2]
