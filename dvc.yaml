stages:
  split:
    cmd: python -m kgcover.pipeline.stage split
    deps: [data, configs/cutoffs.yaml]
    params:
      - configs/settings.yaml: [split, score.types]
    outs:
      - candidate/training.safetensors
      - candidate/trained_predicates.json
      - candidate/holdout.safetensors
      - candidate/holdout_types.safetensors
      - candidate/graph.parquet
      - candidate/layout.safetensors
      - candidate/graph_types.safetensors
      - candidate/entities.parquet
      - candidate/predicates.parquet
      - candidate/verdicts.parquet
      - candidate/inputs.json
    metrics: [candidate/split.json]
  check:
    cmd: python -m kgcover.pipeline.stage check
    deps:
      - candidate/training.safetensors
      - candidate/holdout.safetensors
      - candidate/graph.parquet
    outs: [candidate/checked.json, candidate/fact_docs]
  encode:
    cmd: python -m kgcover.pipeline.stage encode
    deps:
      - candidate/entities.parquet
      - candidate/training.safetensors
      - candidate/holdout.safetensors
    params:
      - configs/settings.yaml: [score]
    outs:
      - candidate/training_texts.parquet
      - candidate/holdout_texts.parquet
      - candidate/graph_texts.parquet
  train:
    cmd: python -m kgcover.pipeline.stage train
    deps: [candidate/training.safetensors, candidate/checked.json]
    params:
      - configs/settings.yaml: [train]
      - configs/cutoffs.yaml: [training.parent, training.reuse]
    outs: [candidate/model.safetensors, candidate/training_curve.json]
  tune:
    cmd: python -m kgcover.pipeline.stage tune
    deps:
      - candidate/training.safetensors
      - candidate/training_texts.parquet
      - candidate/model.safetensors
    params:
      - configs/settings.yaml: [score.name, score.without, score.raps_penalty, score.raps_free_ranks]
    outs:
      - candidate/rules.safetensors
      - candidate/combiner.safetensors
      - candidate/text_model.safetensors
      - candidate/tuning.safetensors
  index:
    cmd: python -m kgcover.pipeline.stage index
    deps:
      - candidate/text_model.safetensors
      - candidate/training.safetensors
      - candidate/training_texts.parquet
      - candidate/holdout_texts.parquet
      - candidate/graph_texts.parquet
    outs: [candidate/text.safetensors]
  score:
    cmd: python -m kgcover.pipeline.stage score
    deps:
      - candidate/text_model.safetensors
      - candidate/training.safetensors
      - candidate/training_texts.parquet
      - candidate/holdout_texts.parquet
      - candidate/model.safetensors
      - candidate/rules.safetensors
      - candidate/combiner.safetensors
      - candidate/holdout.safetensors
      - candidate/holdout_types.safetensors
    params:
      - configs/settings.yaml: [score.name, score.raps_penalty, score.raps_free_ranks]
    outs: [candidate/calibration.safetensors, candidate/test.safetensors]
    metrics: [candidate/scoring.json]
  calibrate:
    cmd: python -m kgcover.pipeline.stage calibrate
    deps:
      - candidate/trained_predicates.json
      - candidate/model.safetensors
      - candidate/tuning.safetensors
      - candidate/calibration.safetensors
      - candidate/test.safetensors
    params:
      - configs/settings.yaml: [calibrate]
    outs: [candidate/thresholds.safetensors, candidate/groups.json]
    metrics: [candidate/metrics.json]
  exchangeability:
    cmd: python -m kgcover.pipeline.stage exchangeability
    deps:
      - candidate/groups.json
      - candidate/predicates.parquet
      - candidate/holdout.safetensors
      - candidate/calibration.safetensors
      - candidate/test.safetensors
    params:
      - configs/settings.yaml: [check]
    outs: [candidate/promises.json, candidate/exchangeability_docs]
    metrics: [candidate/exchangeability.json]

plots:
  - candidate/training_curve.json: {x: epoch, y: tuning_mrr, title: Filtered MRR on validation triples}
  - candidate/groups.json:
      {template: scatter, x: calibration_facts, y: coverage, title: Test coverage of each predicate and direction}
