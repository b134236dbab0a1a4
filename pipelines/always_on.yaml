# Serve, capture the traffic, and learn from it with nobody watching. It needs no first drafter.
#
#   draftloop run pipelines/always_on.yaml --target MODEL
steps: [serve]
serve:
  learn: true
capture:
  retention_days: 7
