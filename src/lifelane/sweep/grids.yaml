# The built-in sweeps, in the layout of `compare.grids`.
methods:
  finetune: {method: finetune}
  replay: {method: replay}
  cwr: {method: cwr}
  cwr_replay: {method: cwr_replay}
  lwf: {method: lwf}
  icarl: {method: icarl}
  eeil: {method: eeil}
  bic: {method: bic}
  lucir: {method: lucir}
  der: {method: der}
  er_ace: {method: er_ace}
  ewc: {method: ewc}
  wa: {method: wa}
  mir: {method: mir}
  adjusted_replay: {method: adjusted_replay}
  joint: {method: joint}
table1:  # ablations of the challenge report; run after `lifelane use soda10m`
  the report: {}
  ResNet-34: {model: {backbone: resnet34.tv_in1k}}
  a third of the rate: {train: {lr: 0.0033}}
  Adam: {train: {optimizer: adam}}
  inverse-frequency weights: {methods: {cwr_replay: {loss_weights: inverse_frequency}}}
  no upsampling: {model: {input_size: 64}}
  no flip: {methods: {cwr_replay: {mirror: false}}}
  no double pass: {methods: {cwr_replay: {double_pass: false}}}
  no CWR: {methods: {cwr_replay: {cwr: none}}}
  frozen backbone: {train: {freeze_backbone: true}}
  no replay: {methods: {cwr_replay: {replay: false}}}
  one pooled reservoir: {methods: {cwr_replay: {balanced: false}}}
  first-in first-out: {methods: {cwr_replay: {sampling: fifo}}}
margin:  # adjusted_replay against both forms of cwr_replay
  cwr_replay: {method: cwr_replay}
  cwr_replay with replace: {method: cwr_replay, methods: {cwr_replay: {cwr: replace}}}
  adjusted_replay: {method: adjusted_replay}
  adjusted_replay unaveraged: {method: adjusted_replay, methods: {adjusted_replay: {averaging: 0}}}
ingredients:  # ablations of adjusted_replay; requires method: adjusted_replay
  whole: {}
  no adjustment: {methods: {adjusted_replay: {adjustment: 0}}}
  no rarity: {methods: {adjusted_replay: {rarity: 0}}}
  no mirror: {methods: {adjusted_replay: {mirror: false}}}
  flips only: {methods: {adjusted_replay: {augment: {shift: 0, zoom: 0, gain: 0, gamma: 0}}}}
precision:
  auto: {}
  float32: {model: {precision: float32}}
online:  # run after `lifelane use cifar100-online`
  replay: {method: replay}
  er_ace: {method: er_ace}
  der: {method: der, train: {batch_size: 30}}
  mir: {method: mir}
protocol:  # the effect of the backbone and of augmentation; run after `lifelane use cifar100-online`
  paper: {}
  random order: {scenario: {seed: 1}}
  augmented: {train: {augment: {flip: true, shift: 0.125}}}
  ResNet-32: {model: {backbone: resnet32}}
  both: {model: {backbone: resnet32}, train: {augment: {flip: true, shift: 0.125}}}
baselines:  # five class-incremental methods, each with and without its key component
  finetune: {method: finetune}
  replay: {method: replay}
  lwf: {method: lwf}
  lwf without distillation: {method: lwf, methods: {lwf: {distillation: 0}}}
  icarl: {method: icarl}
  icarl without nearest mean: {method: icarl, methods: {icarl: {nearest_mean: false}}}
  eeil: {method: eeil}
  eeil without balancing: {method: eeil, methods: {eeil: {balanced_share: 0}}}
  bic: {method: bic}
  bic without correction: {method: bic, methods: {bic: {correction: false}}}
  lucir: {method: lucir}
  lucir without its losses: {method: lucir, methods: {lucir: {less_forget: 0, ranking: 0}}}
