# Prometheus alert rules for Weir. docs/guides/on-call.md says what to do about each.
groups:
  - name: weir
    rules:
      - alert: WeirRedisAway
        expr: max by (job, server) (weir_breaker_open) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Each instance decides alone, because Redis at {{ $labels.server }} is unavailable."

      # An outage has the alert above, and these reasons do not heal by themselves.
      - alert: WeirStoreRefuses
        expr: sum by (job, kind) (increase(weir_store_errors_total{kind=~"auth|read_only|out_of_memory|bad_key"}[2m])) > 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "Redis refuses Weir's calls: {{ $labels.kind }}."

      - alert: WeirStoreLost
        expr: sum by (job) (increase(weir_uncounted_total{reason="store_lost"}[15m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "Redis has lost data, so invoices can be too low."

      - alert: WeirUsageLost
        expr: sum by (job) (increase(weir_settlements_lost_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Some usage may not have reached Redis."

      - alert: WeirBacklogStuck
        expr: max by (job, instance) (weir_backlog) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has the only copy of some usage; do not restart it."

      # The two reasons that are left out have alerts of their own.
      - alert: WeirUncounted
        expr: sum by (job, reason) (increase(weir_uncounted_total{reason!~"store_lost|settlement_lost"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Requests pass without their store counting them: {{ $labels.reason }}."

      # The threshold is a bucket's edge below half of the default deadline.
      - alert: WeirRedisSlow
        expr: histogram_quantile(0.99, sum by (job, le) (rate(weir_redis_call_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One call to Redis in a hundred takes over 100 ms, so timeouts are near."

      - alert: WeirDenialsHigh
        expr: |
          sum by (job, limit) (rate(weir_decisions_total{mode="enforce", outcome=~"denied|denied_locally"}[5m]))
            / (sum by (job, limit) (rate(weir_decisions_total{mode="enforce"}[5m])) > 1) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The limit {{ $labels.limit }} denies over half of its requests."

      - alert: WeirKeyMissing
        expr: |
          sum by (job, limit) (rate(weir_key_fallbacks_total[15m]))
            / (sum by (job, limit) (rate(weir_decisions_total[15m])) > 1) > 0.9
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Almost no request has the key of the limit {{ $labels.limit }}."

  - name: weir-gateway
    rules:
      - alert: WeirReloadFailed
        expr: sum by (job) (increase(weir_reloads_total{result="error"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "A changed rules file was refused, and the old rules stayed."

      - alert: WeirForwardAuthRefused
        expr: sum by (job) (increase(weir_forward_auth_refusals_total[2m])) > 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "Weir refuses a proxy's calls, so that proxy refuses its clients."

      - alert: WeirLookupsFailing
        expr: sum by (job) (increase(weir_lookups_total{result="failed"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Lookups of plans fail, so keys without a recent answer get 503."

      - alert: WeirUpstreamFailing
        expr: sum by (job, status) (rate(weir_upstream_errors_total[5m])) > 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The upstream fails over one request a second, with {{ $labels.status }}."
