# promtool test rules monitoring/alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: a healthy instance with one short outage raises nothing
    interval: 1m
    input_series:
      - { series: 'weir_breaker_open{server="a"}', values: 0x5 1 0x40 }
      - { series: 'weir_uncounted_total{reason="timeout"}', values: 0x5 900x40 }
      - { series: weir_backlog, values: 0x5 800 20 0x39 }
      - { series: 'weir_decisions_total{limit="api", mode="enforce", outcome="allowed"}', values: 0+6000x45 }
      - { series: 'weir_decisions_total{limit="api", mode="enforce", outcome="denied"}', values: 0+600x45 }
      - { series: 'weir_key_fallbacks_total{limit="api"}', values: 0+600x45 }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[45m])', eval_time: 45m, exp_samples: [] }

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - { series: 'weir_breaker_open{server="a"}', values: 1x45 }
      - { series: 'weir_store_errors_total{kind="auth"}', values: 0+5x45 }
      - { series: 'weir_uncounted_total{reason="auth"}', values: 0+5x45 }
      - { series: 'weir_redis_call_seconds_bucket{le="0.1"}', values: 0+50x45 }
      - { series: 'weir_redis_call_seconds_bucket{le="0.25"}', values: 0+100x45 }
      - { series: 'weir_redis_call_seconds_bucket{le="+Inf"}', values: 0+100x45 }
      - { series: 'weir_decisions_total{limit="api", mode="enforce", outcome="denied"}', values: 0+600x45 }
      - { series: 'weir_key_fallbacks_total{limit="api"}', values: 0+600x45 }
      - { series: 'weir_uncounted_total{reason="store_lost"}', values: 0x40 1x5 }
      - { series: weir_settlements_lost_total, values: 0x40 1x5 }
      - { series: weir_backlog, values: 800x45 }
      - { series: 'weir_reloads_total{result="error"}', values: 0x40 1x5 }
      - { series: weir_forward_auth_refusals_total, values: 0+5x45 }
      - { series: 'weir_upstream_errors_total{status="502"}', values: 0+600x45 }
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 45m
        exp_samples: [{ labels: "{}", value: 12 }]
