# The README's command, `main.py --dataset cifar10 --strategy IMP`, with its dense source.
settings:
  strategy: IMP
  dataset: cifar10
seeds: [0]
