# One machine with one GPU of 48 GB or more, and an 8B model. Not yet run on a GPU.
#
#   draftloop distill --config configs/one_gpu.yaml --prompts prompts.jsonl
#   draftloop serve --config configs/one_gpu.yaml
target: Qwen/Qwen3-8B
engine:
  max_requests: 64
  prefill_rows: 2048
  kv_gib: 12 # fixed, since two processes share the GPU
training:
  stream_taps: true # stored training samples would take 32 KB a token
stages:
  taps: {gpus: 0.5}
  train: {gpus: 0.5}
serve:
  capture: true
