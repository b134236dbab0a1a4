# Prometheus alert rules, which prometheus.yaml loads.
#
#   promtool check rules serving/alerts.yaml
groups:
  - name: draftloop
    rules:
      - alert: DraftloopDown
        expr: up{job="draftloop"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The endpoint does not answer.

      # Tokens per step also fall when the load rises, but then the acceptance rate goes up.
      - alert: DraftloopAcceptanceFalling
        expr: |
          sum by (model_name, route) (rate(draftloop:step_tokens_total[30m]))
            / sum by (model_name, route) (rate(draftloop:steps_total[30m]))
          < 0.85 * sum by (model_name, route) (rate(draftloop:step_tokens_total[1d]))
            / sum by (model_name, route) (rate(draftloop:steps_total[1d]))
          and sum by (model_name, route) (rate(draftloop:accepted_tokens_total[30m]))
            / sum by (model_name, route) (rate(draftloop:drafted_tokens_total[30m]))
          < sum by (model_name, route) (rate(draftloop:accepted_tokens_total[1d]))
            / sum by (model_name, route) (rate(draftloop:drafted_tokens_total[1d]))
          and sum by (model_name, route) (increase(draftloop:steps_total[30m])) > 1000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Route {{ $labels.route }} accepts fewer drafts than over the last day. Retrain it.

      - alert: DraftloopOverloaded
        expr: sum by (model_name) (rate(draftloop:refused_requests_total{status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are refused because the queue is full. Allow more replicas.

      - alert: DraftloopErrors
        expr: sum by (model_name) (increase(draftloop:refused_requests_total{status=~"5.."}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Requests have failed inside the server.

      - alert: DraftloopRegistryNotFollowed
        expr: draftloop:registry_errors > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A replica cannot take the champion. GET /drafters has the reason.

      - alert: DraftloopCapturesDropped
        expr: increase(draftloop:dropped_captures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Traces are being dropped. logs/serve.log has the reason.
