# Single-pass CIFAR-100 as in the ER-ACE paper: 20 experiences of 5 classes in label order, in
# batches of 10 new and 10 replayed samples, with a slim ResNet-18 and no augmentation.
method: er_ace
data: {source: folders, root: data/cifar100, val_fraction: 0, published_splits: true, crop_size: 32}
scenario: {kind: classes, first: 5, steps: [5], seed: sorted}
model: {backbone: resnet18_slim, weights: random, input_size: 32}
train: {batch_size: 20, lr: 0.1}
methods:
  replay: {memory: 10000}
  der: {memory: 10000}
  er_ace: {memory: 10000}
  mir: {memory: 10000}
evaluate: {split: test}
