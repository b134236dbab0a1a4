# Retrain every six hours on what `draftloop serve --capture` has stored in the same home.
# For cron, remove `every_seconds`: each run is then one cycle.
#
#   draftloop run pipelines/scheduled.yaml --target MODEL
steps: [retrain]
learn:
  every_seconds: 21600
