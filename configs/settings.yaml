# Every value here is the default. A key that kgcover does not know is an error.

split:
  seed: 0
  held_out: 0.05          # fraction of each predicate's triples for calibration and test
  tuning: 0.05            # fraction for validation: early stopping and fitting the reranker
  enough: 99              # calibration triples to aim for, taking at most a fifth of a predicate
  enough_for: {}          # the same for one predicate, taking up to half: {treats: 299}
  most: 1000              # held-out triples of one predicate, at most
  mirrors: detect         # or pairs of inverse predicates: [[married_to, married_to], [part_of, has_part]]

train:
  model: complex          # complex, distmult, rescal, transe, rotate, or any PyKEEN model
  dimension: null         # null: chosen for the model and the size of the graph
  epochs: null
  batch_size: null
  learning_rate: null
  regularization: null
  negatives: auto         # all, or how many to sample in each step
  options: {}             # passed to PyKEEN's class
  seed: 0

score:
  name: graph             # graph, softmax, negscore, minmax, aps, raps
  without: []             # of frequency, type, recency, link, rules, proximity, peers, region
  text: words             # words, none, or a sentence encoder's name or directory
  raps_penalty: 0.01
  raps_free_ranks: 5
  types: {}               # allowed answers, in place of those seen: {treats: {tail: [Disease]}}

calibrate:
  target: 0.9
  targets: {}             # for single predicates: {contraindicated_for: 0.99}
  confidence: null        # 0.95: each release meets its target with this probability
  method: default         # default, kgcp, mcp, clustercp, condkgcp
  merging: manhattan      # manhattan, euclidean, cosine, random, none
  rank_cap: true
  by_direction: true
  phi: null               # minimum triples of a partition; null: from the target, or tuned
  gamma: null             # condkgcp only; null: tuned
  seed: 0

check:
  significance: 0.04      # probability that any exchangeability test fails with no drift

monitor:
  labels_per_false_alarm: 200000
  tolerance: 0.1          # misses may exceed the target miss rate by this fraction of it
  policy: default         # default, frozen, recalibrate (never retrain), retrain (always)
  size_growth: 1.5        # retrain when sets have grown by this factor
  graph_growth: 1.5       # retrain when the graph has grown by this factor

schedule:
  name: kgcover           # of the deployments; workspaces that share a server need their own
  inbox: inbox
  inbox_options: {}       # by subdirectory or pattern: {drugs: {source: drugs, snapshot: true}}
  settle_seconds: 30      # a file waits until it has been unmodified this long
  ingest: "*/5 * * * *"   # cron; null: only by hand
  monitor: "0 * * * *"
  refresh: "30 2 * * *"
  retrain: "30 3 * * 0"
  timezone: UTC
  port: 4200
  webhook: null           # a URL that gets alarms as JSON; it is moved to a file that git ignores

history:
  commit: false           # commit kgcover's own files after each operation
  push: false             # dvc push, and git push if the branch has an upstream

# Always kept: triples, the ledger, the live release and the one before it, every release that was
# trained or recalibrated, and whatever those need. Of the rest, the newest; null keeps all.
keep:
  reports: 168            # Evidently's pages of checks: a week of hourly ones
  refreshed_releases: 7
  dvc_changes: 24         # what so many of kgcover's changes replaced stays in DVC's cache
  prefect_days: 30        # runs and their logs, on the server of `kgcover schedule`

compute:
  cluster: null           # a Dask scheduler's address
  wait_seconds: 600       # for another run in this workspace
