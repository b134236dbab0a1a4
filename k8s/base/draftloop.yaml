# The draftloop config that every pod reads. An overlay adds hardware.yaml.
storage:
  uri: s3://draftloop/state
registry:
  uri: http://mlflow:5000
cluster:
  autoscales: true
distill:
  prompts: s3://draftloop/prompts.jsonl
serve:
  replicas: "1:4"
  capture: true
  drain_seconds: 120 # service.yaml waits at least this long, in three places
capture:
  flush_seconds: 60
learn:
  poll_seconds: 30
  wait_seconds: 1800
