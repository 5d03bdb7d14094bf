# A method preset for a GPU, to apply after a data preset: adapted-vit with DINOv2-B at 224 px.
method: feature_replay
model:
  backbone: vit_base_patch14_dinov2.lvd142m
  weights: pretrained
  input_size: 224
  resize: bicubic
  features: multilayer
  adapt_samples: 5000
