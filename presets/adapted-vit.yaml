# A method preset, to apply after a data preset: a linear probe on DINOv2-S, adapted to the first experience.
method: feature_replay
model: {backbone: auto, weights: pretrained, input_size: auto, resize: bicubic, features: multilayer, adapt_samples: 5000}
