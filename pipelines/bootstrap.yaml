# A first drafter for a model, and what it gains on prompts that it has not seen.
#
#   draftloop run pipelines/bootstrap.yaml --target MODEL \
#       --set distill.prompts=train.jsonl --set bench.prompts=test.jsonl
steps: [distill, bench]
distill:
  limit: 1500
  max_tokens: 128
bench:
  drafters: [lookup, champion]
  limit: 20
  max_tokens: 128
