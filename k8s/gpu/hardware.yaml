# For two distilling pods, and serving pods, with one GPU of 24 GB or more each.
target: Qwen/Qwen3-8B
engine:
  max_requests: 64
  prefill_rows: 2048
training:
  batch_size: 8
stages:
  generate: {workers: 2, cpus: 4, gpus: 1}
  taps: {workers: 1, cpus: 4, gpus: 1}
  train: {workers: 1, cpus: 4, gpus: 1}
  evaluate: {cpus: 4, gpus: 1}
  retrain: {gpus: 1}
  serve: {cpus: 4, gpus: 1}
