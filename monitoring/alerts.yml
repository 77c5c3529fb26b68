# Every API process reports the same figures, so series are joined with `max` before any `sum`.
groups:
  - name: tokenspool
    rules:
      - alert: TokenspoolDown
        expr: max(up{job="tokenspool"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No API process gives metrics. They are down, Redis is away, or the metrics key is wrong.

      - alert: TokenspoolNoWorker
        expr: |
          max by (model) (tokenspool_jobs_queued) > 0
          and max by (model) (tokenspool_workers{state="ready"}) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Jobs wait for {{ $labels.model }}, and no worker is ready for it.

      - alert: TokenspoolQueueStuck
        # A backlog of `batch` jobs is old by design, so the age alone is no fault.
        expr: |
          max by (model) (tokenspool_queue_age_seconds) > 300
          and max by (model) (rate(tokenspool_queue_wait_seconds_count[5m])) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The oldest job for {{ $labels.model }} has waited {{ $value | humanizeDuration }}, and none starts.

      - alert: TokenspoolJobsFailing
        expr: |
          max by (model) (rate(tokenspool_jobs_total{status="failed"}[10m]))
          / sum by (model) (max by (model, status) (rate(tokenspool_jobs_total[10m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the jobs for {{ $labels.model }} fail."

      - alert: TokenspoolFailovers
        expr: max by (model) (increase(tokenspool_failovers_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Jobs for {{ $labels.model }} lost their worker. Look for a crash in the workers' logs.

      - alert: TokenspoolServerErrors
        expr: |
          sum(max by (method, route, status) (rate(tokenspool_http_requests_total{status=~"5.."}[5m])))
          / sum(max by (method, route, status) (rate(tokenspool_http_requests_total[5m]))) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get a 5xx."

      - alert: TokenspoolRedisFilling
        expr: max(tokenspool_redis_fill_ratio) > 0.7
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Redis is {{ $value | humanizePercentage }} full. Jobs are refused from 80% by default.
