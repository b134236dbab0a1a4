# One machine with no GPU, where memory and disk are shared with other work.
#
#   draftloop distill --config configs/laptop.yaml --prompts prompts.jsonl
#   draftloop serve --config configs/laptop.yaml
target: HuggingFaceTB/SmolLM2-360M-Instruct
engine:
  device: cpu
  max_requests: 16
  kv_gib: 1
distill:
  max_tokens: 128
  lesson_cache_gib: 4
serve:
  replicas: 1
