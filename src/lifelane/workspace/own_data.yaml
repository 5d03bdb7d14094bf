# The defaults for your own dataset, which a preset with `own_data: true` starts from.
method: feature_replay
data: {root: '???', crop: context, crop_size: 112}
scenario: {kind: increments}
model: {resize: bicubic, adapt_samples: auto}
train: {prior: 0.5}
methods:  # no flips, since one class may be the mirror image of another
  cwr: {mirror: false}
  cwr_replay: {mirror: false}
  eeil: {augment: {flip: false}}
  adjusted_replay: {mirror: false, augment: {flip: false}}
