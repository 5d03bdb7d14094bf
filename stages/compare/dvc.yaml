# The report stage depends on this one, so every `dvc repro` includes it.
stages:
  compare:
    wdir: ../..
    cmd: python stages/compare.py
    params: [compare, method, device, data, scenario, model, train, methods, evaluate]
    deps:
      - stages/compare.py
      - src/lifelane/common
      - src/lifelane/shards
      - src/lifelane/formats
      - src/lifelane/data
      - src/lifelane/history
      - src/lifelane/accel
      - src/lifelane/models
      - src/lifelane/learn
      - src/lifelane/methods
      - src/lifelane/evaluation
      - src/lifelane/report
      - src/lifelane/sweep
      - src/lifelane/pipeline
      - methods
      - data/shards
      - data/inputs
      - data/kept
      - results/details  # not read: an experiment must never keep the metrics of other parameters
    outs:
      - results/compare:
          cache: false
          persist: true
