# OFB against the same source narrowed alike in every block, with as many epochs as the search and
# its fine-tuning; and against that shape from scratch, with the source's epochs too. The rates had
# the best validation accuracy in search_fashion_mnist_tuning.yaml.
settings:
  strategy: OFB
  dataset: fashion_mnist
  n_epochs: 5
  threads: 1
grid:
  target_flops: [0.5, 0.25]
cases:
  - search_epochs: 3
    search_learning_rate: (Cosine, 0.002, 1e-05)
    finetune_epochs: 5
    finetune_learning_rate: (Cosine, 0.002, 1e-05)
  - narrowing: uniform
    finetune_epochs: 8
    finetune_learning_rate: (Cosine, 0.004, 1e-05)
  - narrowing: uniform_scratch
    finetune_epochs: 13
    finetune_learning_rate: (Cosine, 0.004, 1e-05)
seeds: [0, 1, 2]
