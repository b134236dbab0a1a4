# For two distilling pods with one GPU each, and serving pods with two, of 24 GB or more.
target: Qwen/Qwen3-8B
backend:
  kind: vllm
  python: /opt/vllm/bin/python
  # A replica asks Ray for the GPUs that these name, so a serving pod must have as many.
  args: [--tensor-parallel-size=2, --max-num-seqs=128, --max-model-len=16384]
engine: # distilling and retraining still run on the native engine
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
  serve: {cpus: 8, gpus: 1} # with vLLM, 1 means whole GPUs
