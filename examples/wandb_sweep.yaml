# A Weights & Biases sweep that drives main.py. From the repository's root:
#   wandb sweep examples/wandb_sweep.yaml
#   wandb agent --forward-signals ENTITY/PROJECT/SWEEP_ID
# `python main.py sweep examples/wandb_sweep.yaml --wandb_mode disabled` runs it without W&B.
program: main.py
project: prunelab
method: grid
metric: {name: final.val.accuracy, goal: maximize}
parameters:
  wandb_mode: {value: online}
  dataset: {value: digits}
  strategy: {value: IMP}
  goal_sparsity: {values: [0.9, 0.98]}
  retrain_schedule: {values: [FT, LLR, ALLR]}
  run_id: {values: [1, 2, 3]}
