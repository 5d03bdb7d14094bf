# A method preset, to apply after a data preset: single-pass adjusted_replay on DINOv2's last blocks.
method: adjusted_replay
model:
  backbone: vit_small_patch14_dinov2.lvd142m
  weights: pretrained
  input_size: 112
  resize: bicubic
  features: normalized
train:
  batch_size: 10
  epochs: 1
  first_epochs: 0
  optimizer: adam
  lr: 0.001
  backbone_lr: 0.00001
  warm_up: 100
  weight_decay: 0
  schedule: constant
  trained_blocks: 6
methods:
  adjusted_replay: {memory: 4000, rarity: 1.0}
