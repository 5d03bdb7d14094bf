# CIFAR-100: 50 classes, then 5 experiences of 10, with 20 exemplars per class and a short schedule.
method: lucir
data: {source: folders, root: data/cifar100, val_fraction: 0, published_splits: true, crop_size: 32}
scenario: {kind: classes, first: 50, steps: [10]}
model: {backbone: resnet32, weights: random, input_size: 32}
train:
  batch_size: 128
  epochs: 30
  first_epochs: 60
  lr: 0.1
  momentum: 0.9
  weight_decay: 0.001
  schedule: cosine
  augment: {flip: true, shift: 0.125, gain: 0.25}
methods:
  replay: {memory: 2000}
  cwr_replay: {per_class: 20}
  icarl: {per_class: 20}
  wa: {per_class: 20}
  eeil: {per_class: 20}
  bic: {per_class: 20}
  lucir: {per_class: 20}
  der: {memory: 2000}
  er_ace: {memory: 2000}
  mir: {memory: 2000, candidates: 320}
  adjusted_replay: {per_class: 20, augment: {shift: 0.125, zoom: 0.2, gain: 0.35, gamma: 0.3, contrast: 0.4}}
evaluate: {split: test}
