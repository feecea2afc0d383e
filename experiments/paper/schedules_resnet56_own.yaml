# Claim 1 on a ResNet-56 that prunelab trained, which has not seen the validation split. The low
# sparsities are where ALLR's discount should pay. LRW is left out: the last twenty epochs of that
# training have FT's rate.
# With --checkpoint, all seeds share that dense run. Without it, each trains its own for 200 epochs.
settings:
  strategy: IMP
  dataset: cifar10
  threads: 1
grid:
  retrain_schedule: [FT, SLR, CLR, LLR, ALLR]
cases:
  - {n_epochs_per_phase: 1, grid: {goal_sparsity: [0.5, 0.7, 0.9]}}
  - {n_epochs_per_phase: 5, goal_sparsity: 0.9}
seeds: [0, 1, 2]
