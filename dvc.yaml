stages:
  validate:
    cmd: python stages/validate.py
    params: [method, seed, device, demo, data, scenario, model, train, methods, evaluate, check, compare]
    deps:
      - stages/validate.py
      - src/lifelane/common
      - src/lifelane/shards
      - src/lifelane/data
      - src/lifelane/accel
      - src/lifelane/models
      - src/lifelane/learn
      - src/lifelane/methods
      - src/lifelane/evaluation
      - src/lifelane/sweep
      - src/lifelane/pipeline
      - methods
      - data/inputs
    outs:
      - results/method-files.json:
          cache: false
          persist: true  # otherwise a rejected parameter would leave it deleted

  demo:
    cmd: python stages/demo.py
    params: [demo, data.root]
    deps:
      - stages/demo.py
      - src/lifelane/common
      - src/lifelane/shards
      - src/lifelane/data
    outs:
      # DVC deletes an output before its stage runs, unless it persists. The stages replace these
      # directories themselves: only after success, and never if one contains a user's file.
      - data/demo:
          persist: true
          cache: false  # `dvc exp run` would check it out by force, and so delete such a file

  crop:
    cmd: python stages/crop.py
    params: [data, scenario]
    deps:
      - stages/crop.py
      - src/lifelane/common
      - src/lifelane/shards
      - src/lifelane/formats
      - src/lifelane/data
      - src/lifelane/history
      - src/lifelane/pipeline
      - ${data.root}
      - corrections.csv
    outs:
      - data/shards:
          persist: true

  train:
    cmd: python stages/train.py
    # Only the selected method's options, so that editing another method's does not retrain.
    params: [method, seed, device, model, train, "methods.${method}"]
    deps:
      - stages/train.py
      - src/lifelane/common
      - src/lifelane/shards
      - src/lifelane/accel
      - src/lifelane/models
      - src/lifelane/learn
      - src/lifelane/methods
      - src/lifelane/curation
      - src/lifelane/pipeline
      - results/method-files.json
      - data/shards
      - data/inputs
    outs:
      # These do not persist, as that would disable the run cache. Validate and crop preserve them.
      - results/snapshots
      - results/learner.safetensors
      - results/timing.json

  evaluate:
    cmd: python stages/evaluate.py
    params: [device, evaluate, data.rename, data.source, data.root]
    deps:
      - stages/evaluate.py
      - src/lifelane/common
      - src/lifelane/shards
      - src/lifelane/history
      - src/lifelane/accel
      - src/lifelane/models
      - src/lifelane/evaluation
      - src/lifelane/pipeline
      - data/shards
      - data/kept  # changes with every release in the history's manifest
      - results/snapshots
    outs:
      - results/details:
          persist: true
      - results/metrics.json:
          cache: false
    metrics:
      - results/summary.json:
          cache: false
      - results/environment.json:
          cache: false

  report:
    cmd: python stages/report.py
    params: [data, scenario, check]
    deps:
      - stages/report.py
      - src/lifelane/common
      - src/lifelane/shards
      - src/lifelane/evaluation
      - src/lifelane/report
      - data/shards
      - data/kept
      - results/snapshots
      - results/details
      - results/compare
    outs: [results/report.html]

metrics:
  - results/compare/metrics.json

plots:
  - accuracy:
      x: experience
      y:
        results/details/accuracy.json: [accuracy, mean_class_accuracy]
      y_label: percent
  - training loss:
      x: samples
      y: {results/snapshots/training.json: loss}
  - prequential accuracy:
      x: samples
      y: {results/snapshots/training.json: accuracy}
      y_label: percent
  - results/details/confusion.json:
      template: confusion_normalized
      x: predicted
      y: actual
      title: Confusion matrix of the final model
  - sweep:
      template: stages/compare/plot-template.json
      x: x
      y: {results/compare/curves.json: accuracy}
      title: Mean accuracy and standard deviation of each variant
