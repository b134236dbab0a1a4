target: HuggingFaceTB/SmolLM2-135M-Instruct
distill:
  limit: 448 # the first prompts; the demo measures on the last ones
  max_tokens: 128
  lesson_cache_gib: 0
training:
  epochs: 2
bench:
  limit: 12
  max_tokens: 128
