# A method preset, to apply after a data preset: a linear probe on a frozen DINOv2.
method: feature_replay
model: {backbone: auto, weights: pretrained, input_size: auto, resize: bicubic, features: auto, adapt_samples: 0}
