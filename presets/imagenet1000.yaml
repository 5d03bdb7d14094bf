# ImageNet-1000 in 10 experiences of 100 classes.
# --data contains train/<class>/ and val/<class>/. Evaluation uses val, as in the papers.
method: icarl
data: {source: folders, root: '???', published_splits: true, crop_size: 256, image_format: jpg}
scenario: {kind: classes, first: 100, steps: [100]}
model: {backbone: resnet18, weights: random, input_size: 224, resize: bilinear}
train:
  batch_size: 128
  epochs: 40
  first_epochs: 80
  lr: 0.1
  momentum: 0.9
  weight_decay: 0.0001
  schedule: cosine
  augment: {flip: true, shift: 0.15, zoom: 0.4, gain: 0.25}
methods:
  replay: {memory: 20000}
  cwr_replay: {per_class: 20}
  icarl: {memory: 20000}
  wa: {memory: 20000}
  eeil: {memory: 20000, augment: {shift: 0.15, zoom: 0.4}}
  bic: {memory: 20000}
  lucir: {memory: 20000, less_forget: 10.0}
  der: {memory: 20000}
  er_ace: {memory: 20000}
  mir: {memory: 20000, candidates: 320}
  adjusted_replay: {memory: 20000, augment: {shift: 0.15, zoom: 0.4}}
