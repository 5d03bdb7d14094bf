# ImageNet-100: the first 100 classes of the seeded order, in 10 experiences of 10.
# --data contains train/<class>/ and val/<class>/. Evaluation uses val, as in the papers.
method: icarl
data: {source: folders, root: '???', published_splits: true, crop_size: 256, image_format: jpg}
scenario: {kind: classes, first: 10, steps: [10], only: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]}
model: {backbone: resnet18, weights: random, input_size: 224, resize: bilinear}
train:
  batch_size: 128
  epochs: 40
  first_epochs: 80
  lr: 0.1
  momentum: 0.9
  weight_decay: 0.0005
  schedule: cosine
  augment: {flip: true, shift: 0.15, zoom: 0.4, gain: 0.25}
methods:
  replay: {memory: 2000}
  cwr_replay: {per_class: 20}
  icarl: {memory: 2000}
  wa: {memory: 2000}
  eeil: {memory: 2000, augment: {shift: 0.15, zoom: 0.4}}
  bic: {memory: 2000}
  lucir: {memory: 2000, less_forget: 10.0}
  der: {memory: 2000}
  er_ace: {memory: 2000}
  mir: {memory: 2000, candidates: 320}
  adjusted_replay: {memory: 2000, augment: {shift: 0.15, zoom: 0.4}}
