# Routine work must fire nothing, at any moment.
rule_files: [../rules.yaml]
tests:
  - name: enabling, upgrading and rolling back Memory QoS with pods running
    interval: 1m
    input_series:
      - {series: 'up{job="memqos", node="n1"}', values: 1x90}
      - {series: 'memqos_signal_available{node="n1", signal="promise"}', values: 1x9 0 0 1x18 0 1x28 0 1x30}
      - {series: 'memqos_finding{node="n1", kind="protection_off", severity="info"}', values: 1x9 stale _x49 1x30}
      - {series: 'memqos_finding{node="n1", kind="kubelet_config_changed", severity="warning"}', values: 1x20 stale}
      - {series: 'memqos_finding{node="n1", kind="kernel_ignores_min", severity="warning"}', values: 1x90}
      - {series: 'memqos_finding{node="n1", kind="protection_voided", severity="error"}', values: _x10 1 1 stale}
      - {series: 'memqos_finding{node="n1", namespace="shop", pod="db", kind="awaiting_recreation", severity="warning"}', values: _x10 1x49 stale}
      - {series: 'memqos_finding{node="n1", namespace="shop", pod="new", kind="page_cache_oom_risk", severity="warning"}', values: _x15 1x75}
      - {series: 'memqos_finding{node="n1", namespace="shop", pod="web", kind="stale_throttle", severity="warning"}', values: _x30 1x60}
      - {series: 'memqos_finding{node="n1", namespace="shop", pod="new", kind="stale_protection", severity="warning"}', values: _x60 1x30}
      - series: memqos_judged_reclaim_bytes_total{node="n1", namespace="shop", pod="db", container="app", qos_class="Guaranteed", verdict="unprotected"}
        values: 0+104857600x90
    promql_expr_test: &nothing_fired
      - eval_time: 90m
        expr: count_over_time(ALERTS{alertstate="firing"}[2h])
        exp_samples: []

  - name: restarting the daemon, whose counters held old news
    interval: 1m
    input_series:
      - {series: 'up{job="memqos", node="n1"}', values: 1x39 0 1x50}
      - series: memqos_unexpected_reclaim_bytes_total{node="n1", namespace="shop", pod="db", container="app", qos_class="Guaranteed", verdict="misconfigured"}
        values: 104857600x39 stale 0x50
      - series: memqos_oom_kills_total{node="n1", namespace="shop", pod="db", container="app", scope="container"}
        values: 4x39 stale 0x50
      - {series: 'memqos_lost_records_total{node="n1", kind="kills"}', values: 5x39 stale 5x51}
      - {series: 'memqos_signal_available{node="n1", signal="pods"}', values: 1x39 stale 0 1x50}
    promql_expr_test: *nothing_fired

  - name: rebooting one node after another, so that some node is always down or without pods
    interval: 1m
    input_series:
      - {series: 'up{job="memqos", node="n1"}', values: 1x19 0x9 1x61}
      - {series: 'up{job="memqos", node="n2"}', values: 1x29 0x9 1x51}
      - {series: 'up{job="memqos", node="n3"}', values: 1x39 0x9 1x41}
      - {series: 'memqos_signal_available{node="n1", signal="pods"}', values: 1x19 stale _x9 0x8 1x52}
      - {series: 'memqos_signal_available{node="n2", signal="pods"}', values: 1x29 stale _x9 0x8 1x42}
      - {series: 'memqos_signal_available{node="n3", signal="pods"}', values: 1x39 stale _x9 0x8 1x32}
    promql_expr_test: *nothing_fired

  - name: removing one node and adding another
    interval: 1m
    input_series:
      - {series: 'up{job="memqos", node="n1"}', values: 1x90}
      - {series: 'up{job="memqos", node="old"}', values: 1x19 0x9 stale}
      - {series: 'up{job="memqos", node="new"}', values: _x30 0x9 1x50}
    promql_expr_test: *nothing_fired

  - name: upgrading the API server, with two short outages
    interval: 1m
    input_series:
      - {series: 'up{job="memqos", node="n1"}', values: 1x90}
      - {series: 'memqos_signal_available{node="n1", signal="pods"}', values: 1x19 0x7 1 1 0x7 1x52}
    promql_expr_test: *nothing_fired
