target: HuggingFaceTB/SmolLM2-135M-Instruct
distill:
  limit: 160 # the first prompts. The next are live traffic, and the demo measures on the last ones
  max_tokens: 64
  lesson_cache_gib: 0
training:
  epochs: 2
capture:
  flush_seconds: 1
learn:
  epochs: 2
  least_answers: 8
bench: # `prompts` would replace the traffic after the shift
  limit: 8
  max_tokens: 64
