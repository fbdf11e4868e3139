rule_files:
  - ../../alerts/forebay.yml
evaluation_interval: 30s
tests:
  - name: a pool that is fully used, and had one bad moment, raises nothing
    interval: 30s
    input_series:
      - {series: 'forebay_connections{job="shop",pool="db",state="in_use"}', values: 10x60}
      - {series: 'forebay_max_connections{job="shop",pool="db"}', values: 10x60}
      - {series: 'forebay_timeouts_total{job="shop",pool="db"}', values: 0x10 3x20 0x30}
      - {series: 'forebay_shed_total{job="shop",pool="db"}', values: 0x10 3x50}
      - {series: 'forebay_gate_shed_total{job="shop",pool="db"}', values: 0x10 3x50}
      - {series: 'forebay_connect_failures_total{job="shop",pool="db"}', values: 0x10 3x50}
      - {series: 'forebay_wait_seconds_bucket{job="shop",pool="db",le="0.1"}', values: 0+999x60}
      - {series: 'forebay_wait_seconds_bucket{job="shop",pool="db",le="+Inf"}', values: 0+1000x60}
      - {series: 'forebay_diagnosis{job="shop",pool="db",code="leak"}', values: 0x10 1x4 0x46}
      - {series: 'forebay_workers{job="shop",state="answering"}', values: 4x60}
      - {series: 'forebay_workers{job="shop",state="silent"}', values: 0x10 1x2 0x48}
    promql_expr_test:
      - expr: max_over_time(ALERTS{alertstate="firing"}[30m])
        eval_time: 30m
        exp_samples: []

  - name: each lasting fault raises its alert, once for all instances
    interval: 30s
    input_series:
      - {series: 'forebay_timeouts_total{job="shop",instance="a",pool="db"}', values: 0+30x60}
      - {series: 'forebay_timeouts_total{job="shop",instance="b",pool="db"}', values: 0+60x60}
      - {series: 'forebay_shed_total{job="shop",instance="a",pool="db"}', values: 0+60x60}
      - {series: 'forebay_gate_shed_total{job="shop",instance="a",pool="db"}', values: 0x60}
      - {series: 'forebay_shed_total{job="gated",instance="a",pool="db"}', values: 0x60}
      - {series: 'forebay_gate_shed_total{job="gated",instance="a",pool="db"}', values: 0+60x60}
      - {series: 'forebay_connect_failures_total{job="shop",instance="a",pool="db"}', values: 0+1x60}
      - {series: 'forebay_wait_seconds_bucket{job="shop",instance="a",pool="db",le="0.5"}', values: 0+98x60}
      - {series: 'forebay_wait_seconds_bucket{job="shop",instance="a",pool="db",le="1.0"}', values: 0+100x60}
      - {series: 'forebay_wait_seconds_bucket{job="shop",instance="a",pool="db",le="+Inf"}', values: 0+100x60}
      - {series: 'forebay_diagnosis{job="shop",instance="a",pool="db",code="leak"}', values: 1x60}
      - {series: 'forebay_diagnosis{job="shop",instance="b",pool="db",code="leak"}', values: 0x60}
      - {series: 'forebay_diagnosis{job="shop",instance="a",pool="db",code="overload"}', values: 0x60}
      - {series: 'forebay_workers{job="shop",instance="a",state="silent"}', values: 1x60}
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="ForebayRequestsTimeOut",severity="critical"}', value: 1}
          - {labels: '{alertname="ForebayRequestsShed",severity="critical"}', value: 2}
          - {labels: '{alertname="ForebayConnectsFail",severity="critical"}', value: 1}
          - {labels: '{alertname="ForebayWaitsAreLong",severity="warning"}', value: 1}
          - {labels: '{alertname="ForebayHasAFinding",severity="warning"}', value: 1}
          - {labels: '{alertname="ForebayWorkerIsSilent",severity="warning"}', value: 1}
    alert_rule_test:
      - alertname: ForebayRequestsTimeOut
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: shop, pool: db, severity: critical}
            exp_annotations:
              summary: Requests of shop time out waiting for pool db.
              description: 3 a second get no connection. `forebay doctor` says why.
      - alertname: ForebayHasAFinding
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: shop, pool: db, code: leak, severity: warning}
            exp_annotations:
              summary: Pool db in shop is diagnosed with leak.
              description: "`forebay doctor` gives the figures, the line of code and the remedy."
