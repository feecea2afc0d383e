# The public ResNet-56 at 89%, in the time that record_resnet56.yaml's 18 epochs took on PyTorch's
# kernels. A step on prunelab's is three times as fast (docs/results.md), which gives 54 epochs.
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
  retrain_schedule: LLR
  test_interval: 54  # that file has seen the validation images, so their accuracy says little
  threads: 1
cases:
  # This is the attempt, since it was the best in 18 epochs. Only the test set could choose between
  # it and the others, so they are shown beside it and do not replace it.
  - {n_epochs_per_phase: 54}
  - {n_epochs_per_phase: 18, n_phases: 3}
  # The teacher's pass adds a third to a step.
  - {n_epochs_per_phase: 40, distill: True, distill_weight: 0.9, distill_temperature: 4}
seeds: [0]
