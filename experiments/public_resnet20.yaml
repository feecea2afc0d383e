# For --config: the ResNet-20 of akamaster/pytorch_resnet_cifar10, and how it was trained.
dataset: cifar10
arch: ResNet20
checkpoint: data/checkpoints/resnet20-12fca82f.th
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
n_epochs: 200
learning_rate: (MultiStepLR, 0.1, [100|150], 0.1)
weight_decay: 1e-4
