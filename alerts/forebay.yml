# Prometheus alert rules for the metrics of forebay.prometheus. See docs/metrics.md.
# None is about use alone: a pool that is fully used while nobody waits is healthy.
groups:
  - name: forebay
    rules:
      - alert: ForebayRequestsTimeOut
        expr: sum by (job, pool) (rate(forebay_timeouts_total[2m])) > 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "Requests of {{ $labels.job }} time out waiting for pool {{ $labels.pool }}."
          description: "{{ $value | humanize }} a second get no connection. `forebay doctor` says why."

      - alert: ForebayRequestsShed
        expr: sum by (job, pool) (rate(forebay_shed_total[2m]) + rate(forebay_gate_shed_total[2m])) > 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "Requests of {{ $labels.job }} are shed by pool {{ $labels.pool }} or its middleware."
          description: "{{ $value | humanize }} requests a second are refused. `forebay doctor` says why."

      - alert: ForebayConnectsFail
        expr: sum by (job, pool) (rate(forebay_connect_failures_total[2m])) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Pool {{ $labels.pool }} in {{ $labels.job }} keeps failing to connect."
          description: "A server is down or refuses connections. `forebay doctor` names it."

      - alert: ForebayWaitsAreLong
        expr: histogram_quantile(0.99, sum by (job, pool, le) (rate(forebay_wait_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Requests of {{ $labels.job }} wait long for pool {{ $labels.pool }}."
          description: "One in a hundred waits {{ $value | humanizeDuration }} or more."

      - alert: ForebayHasAFinding
        expr: max by (job, pool, code) (forebay_diagnosis) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Pool {{ $labels.pool }} in {{ $labels.job }} is diagnosed with {{ $labels.code }}."
          description: "`forebay doctor` gives the figures, the line of code and the remedy."

      - alert: ForebayWorkerIsSilent
        expr: forebay_workers{state="silent"} > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A worker of {{ $labels.job }} on {{ $labels.instance }} does not answer."
          description: "It is stopped or stuck. It keeps its connections, and the gauges leave them out."
