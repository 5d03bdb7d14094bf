# The parameters of every stage. The manual's docs/reference/parameters.md gives types and ranges.
# The defaults train on synthetic demo data; `lifelane use PRESET --data PATH` selects a dataset.

method: cwr_replay  # the training algorithm: a name under `methods`
seed: 0  # random seed for training; the shards do not depend on it
device: auto  # auto, cpu or cuda; auto selects a usable GPU if there is one

demo:  # the synthetic dataset that the demo stage generates
  seed: 0  # random seed
  scale: 1.0  # multiplier for the number of samples

data:  # the dataset and its crops; `lifelane use` detects the layout
  source: soda10m  # annotation format: soda10m, coco, yolo, voc, cvat, labelme, csv, folders, webdataset or history
  root: data/demo  # dataset directory; the paths below are relative to it
  # Per split: the file (coco, cvat, csv), the directory (voc, labelme) or a list file (voc).
  annotations: {train: train.json, val: val.json, test: test.json}
  # Per split: the directory of images, or of shards (webdataset).
  images: {train: train, val: val, test: test}
  description: ''  # dataset YAML or obj.data (yolo), or a file of class names (yolo, webdataset)
  class_level: 0  # folders: depth of the class directory; 1 is the outermost, 0 the image's parent
  # Classes to keep, after renaming; empty keeps all.
  classes: []
  rename: {}  # old class name: new name; equal new names merge classes
  min_area: 0  # drop boxes with a smaller area, in pixels
  drop_occluded: false  # coco, voc, cvat: drop boxes marked as occluded
  val_fraction: 0.2  # fraction of frame groups held out if the dataset has no validation split
  val_seed: 0  # random seed of that hold-out
  published_splits: false  # keep val and test images that also occur in train, as benchmarks do
  crop: square  # square (the challenge's), or context: a window that fits the box's shape
  crop_size: 64  # side of a stored crop, in pixels
  image_format: png  # encoding of the crops: png (lossless) or jpg (smaller)

scenario:  # how the training split is divided into experiences
  kind: challenge  # challenge, increments, attribute, time, chunks or classes
  # attribute, time: the frame attributes to group by; `folder` is the subdirectory.
  by:
  - period
  every: month  # time: duration of an experience: hour, day, week, month or year
  # attribute, classes: the order of the values or classes; empty is sorted or seeded.
  order: []
  chunks: 5  # chunks: number of equal parts
  first: 2  # classes: size of the first class group
  # classes: sizes of the following groups; the last one repeats.
  steps:
  - 2
  seed: 1993  # classes: random seed of the class order, or sorted
  # Experiences to train on, numbered from 1; empty selects all.
  only: []

model:  # `auto` is DINOv2-S at 112 px for feature_replay, slda and ranpac, else ResNet-18 at 64 px
  backbone: auto  # a timm model name, resnet32 or resnet18_slim
  weights: pretrained  # pretrained (from the Hugging Face Hub), random, or a file in data/inputs/
  input_size: auto  # side to which crops are resized for the backbone, in pixels
  resize: auto  # interpolation: nearest, bilinear or bicubic
  features: auto  # pooled (the backbone's output), normalized, or multilayer (pooled over the box)
  precision: auto  # auto (bfloat16 where supported, and int8 DINOv2-S features on a CPU) or float32
  adapt_samples: 0  # frozen backbones: max samples for LoRA adaptation; auto adapts where it helps

train:  # methods on a frozen backbone ignore the optimizer's and the augmentation's parameters
  batch_size: 10  # samples per step, new and replayed together
  epochs: 1  # epochs per experience
  first_epochs: 0  # epochs of the first experience; 0 uses `epochs`
  optimizer: sgd  # sgd or adam
  lr: 0.01  # learning rate
  backbone_lr: 0  # learning rate of the backbone; 0 uses `lr`
  warm_up: 0  # learning rate warm-up steps, once at the start of the stream
  momentum: 0  # SGD momentum
  weight_decay: 0  # weight decay coefficient
  schedule: constant  # learning rate schedule per experience: constant, cosine or steps
  # steps: the epochs at which the learning rate is divided by 10.
  milestones:
  - 80
  - 120
  freeze_backbone: false  # train only the head after the first experience
  trained_blocks: 0  # train only the last N transformer or residual blocks; 0 trains all layers
  prior: 0  # weight of the class prior in predictions: 0 is uniform, 1 the training frequencies
  augment:
    flip: false  # flip horizontally with probability 0.5
    shift: 0  # maximum translation, as a fraction of the side; 0.125 is CIFAR's pad-4 crop
    zoom: 0  # scale by a factor within 1 +/- zoom
    gain: 0  # multiply the brightness by a factor within exp(+/- gain)
    gamma: 0  # apply a gamma within exp(+/- gamma)
    contrast: 0  # multiply the contrast by a factor within exp(+/- contrast)
  continue_from: ''  # a saved learner in data/inputs/ to continue from
  threads: auto  # number of CPU threads, which affects rounding; auto is one per core
  keep: all  # the model files that DVC caches: all, or last_snapshot to save disk space

methods:  # the options of each method; only the selected method's block is used
  finetune: {}  # plain fine-tuning
  replay:  # experience replay
    memory: 1000  # replay buffer size, in images
  joint: {}  # training on all data so far
  cwr:  # cwr_replay without a replay buffer
    cwr: average  # head consolidation: average, replace or none
    loss_weights: uniform  # class weights in the loss: uniform or inverse_frequency
    mirror: true  # train on each batch, then on its horizontal flip
    double_pass: true  # train twice on each batch of the first experience
  cwr_replay:  # the method of the SSLAD 2021 challenge report
    cwr: average  # head consolidation: average, replace or none
    loss_weights: uniform  # class weights in the loss: uniform or inverse_frequency
    mirror: true  # train on each batch, then on its horizontal flip
    double_pass: true  # train twice on each batch of the first experience
    replay: true  # use the replay buffer
    per_class: 100  # replay buffer size per class, in images
    balanced: true  # one buffer per class; false pools all classes
    sampling: reservoir  # buffer policy: reservoir or fifo
  lwf:  # Learning without Forgetting
    distillation: 3.0  # weight of the distillation loss
    new_classes_only: true  # restrict the cross-entropy to the new classes
  icarl:  # iCaRL
    memory: 1000  # total number of exemplars
    per_class: 0  # exemplars per class; overrides `memory` if above 0
    loss: softmax  # softmax (most reimplementations) or sigmoid (the paper)
    distillation: 1.0  # weight of the distillation loss
    nearest_mean: true  # predict by nearest class mean; false uses the trained head
  eeil:  # End-to-End Incremental Learning
    memory: 1000  # total number of exemplars
    per_class: 0  # exemplars per class; overrides `memory` if above 0
    distillation: 1.0  # weight of the distillation loss
    balanced_share: 0.75  # epochs of balanced fine-tuning, as a fraction of train.epochs
    noise: 0.3  # scale of the gradient noise
    augment:  # replaces train.augment
      flip: true  # as train.augment.flip
      shift: 0.125  # as train.augment.shift
      zoom: 0  # as train.augment.zoom
      gain: 0.25  # as train.augment.gain
      gamma: 0  # as train.augment.gamma
      contrast: 0.3  # as train.augment.contrast
  bic:  # Bias Correction
    memory: 1000  # total number of exemplars
    per_class: 0  # exemplars per class; overrides `memory` if above 0
    correction: true  # fit a scale and a shift for the logits of new classes
    planned_steps: 0  # if above 0, multiply weight decay by planned_steps / experience number
  lucir:  # LUCIR
    memory: 1000  # total number of exemplars
    per_class: 0  # exemplars per class; overrides `memory` if above 0
    less_forget: 5.0  # base weight of the feature distillation loss
    ranking: 1.0  # weight of the margin ranking loss
    initial_scale: 10.0  # initial scale of the cosine head
  der:  # DER++; a batch is one third new samples and two draws from the buffer
    memory: 1000  # replay buffer size, in images
    alpha: 0.1  # weight of the loss on stored logits
    beta: 0.5  # weight of the loss on stored labels
  er_ace:  # experience replay with asymmetric cross-entropy
    memory: 1000  # replay buffer size, in images
  ewc:  # online Elastic Weight Consolidation
    strength: 1000.0  # weight of the quadratic penalty
    decay: 0.9  # factor by which the earlier Fisher information decays per experience
    fisher_samples: 200  # samples per experience that estimate the Fisher information
  wa:  # Weight Aligning
    memory: 1000  # total number of exemplars
    per_class: 0  # exemplars per class; overrides `memory` if above 0
    aligning: true  # scale the new classes' weights to the old classes' mean norm
  mir:  # Maximally Interfered Retrieval
    memory: 1000  # replay buffer size, in images
    candidates: 50  # buffer samples scored per step; must exceed half of train.batch_size to have an effect
  adjusted_replay:  # class-balanced replay with logit adjustment
    memory: 1000  # replay buffer size, in images
    per_class: 0  # multi-epoch only: exemplars per class; overrides `memory` if above 0
    adjustment: 1.0  # weight of the log class frequency that is added to the logits in the loss
    rarity: 1.5  # single pass only: logit boost for classes too rare to fill their buffer quota
    averaging: 0.996  # single pass only: EMA decay of the weights; 0 disables the EMA
    mirror: true  # predict from an image and its horizontal flip
    distillation: 3.0  # multi-epoch only: weight of the distillation loss
    augment:  # replaces train.augment
      flip: true  # as train.augment.flip
      shift: 0.06  # as train.augment.shift
      zoom: 0.15  # as train.augment.zoom
      gain: 0.375  # as train.augment.gain
      gamma: 0.375  # as train.augment.gamma
      contrast: 0  # as train.augment.contrast
  feature_replay:  # a linear probe on stored features of a frozen backbone
    per_class: 2000  # features stored per class
    c: 10.0  # inverse L2 regularization strength of the logistic regression
    calibration: true  # scale the logits by cross-validation on the stored features
  slda:  # streaming linear discriminant analysis
    shrinkage: 0.01  # shrinkage of the covariance toward a scaled identity
  ranpac:  # ridge regression on random projections
    width: 5000  # dimension of the random projection; the paper uses 10,000

evaluate:  # the evaluate stage
  split: val  # the split to evaluate: val or test
  # Evaluation sets in data/kept/ that lifelane 0.2.0 retained from earlier increments.
  kept: []

check:  # the regressions that `lifelane check` tolerates, in percentage points
  tolerance: 1.0  # maximum accuracy drop, overall and per evaluation set
  class_tolerance: 5.0  # maximum recall drop per class

compare:  # the sweep that every run includes
  grid: none  # none, a built-in sweep such as methods, or a name under `grids`
  # Training seeds; each variant runs once per seed.
  seeds:
  - 0
  - 1
  - 2
  every: 0  # if above 0, also evaluate after every N training samples, for anytime accuracy
  # Values of scenario.seed; each class-incremental variant runs once per class order.
  orders: []
  # Custom sweeps, as sweep name: {variant name: parameter overrides}.
  grids: {}

runtime:  # results do not depend on these, unless Ray workers have different hardware
  workers: 0  # crop processes; 0 is one per core, which is also the maximum
  resident_mb: 2048  # an experience or evaluation set with more MB of pixels is streamed from disk
  cells_per_gpu: 4  # concurrent sweep trials per GPU
  ray_address: ''  # HOST:PORT of a Ray cluster, for sweeps and feature extraction
