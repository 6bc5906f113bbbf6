rule_files: [../rules.yaml]
tests:
  - name: nodes that are not safe for TieredReservation
    interval: 1m
    input_series:
      - {series: 'memqos_finding{cluster="eu", node="n1", kind="kernel_ignores_min", severity="warning"}', values: 1x40}
      - {series: 'memqos_finding{cluster="eu", node="n2", pod="a", kind="runtime_ignores_settings", severity="error"}', values: 1x40}
      - {series: 'memqos_finding{cluster="eu", node="n2", pod="b", kind="runtime_ignores_settings", severity="error"}', values: 1x40}
      - {series: 'memqos_finding{cluster="eu", node="safe", kind="protection_off", severity="info"}', values: 1x40}
      - {series: 'memqos_node_info{cluster="eu", node="n3"}', values: 1x40}
      - {series: 'memqos_unexpected_reclaim_bytes_total{cluster="eu", node="n3", pod="c", verdict="kernel_breach"}', values: 0 67108864x40}
      - {series: 'memqos_node_info{cluster="eu", node="removed"}', values: 1x9 stale}
      - {series: 'memqos_unexpected_reclaim_bytes_total{cluster="eu", node="removed", pod="d", verdict="kernel_breach"}', values: 0 67108864x8 stale}
    promql_expr_test:
      - eval_time: 40m
        expr: sum by (cluster, node, reason) (node:memqos_unsafe_for_tiered_reservation:info)
        exp_samples:
          - {labels: '{cluster="eu", node="n1", reason="kernel_ignores_min"}', value: 1}
          - {labels: '{cluster="eu", node="n2", reason="runtime_ignores_settings"}', value: 1}
          - {labels: '{cluster="eu", node="n3", reason="kernel_breach"}', value: 1}

  - name: sums, with the same node name in two clusters
    interval: 1m
    input_series:
      - {series: 'memqos_node_info{cluster="eu", node="n1", policy="None"}', values: 1x10}
      - {series: 'memqos_node_info{cluster="eu", node="n2", policy="None"}', values: 1x10}
      - {series: 'memqos_floor_bytes{cluster="eu", node="n1", pod="a", protection="hard"}', values: 100x10}
      - {series: 'memqos_floor_bytes{cluster="eu", node="n1", pod="b", protection="hard"}', values: 150x10}
      - {series: 'memqos_floor_bytes{cluster="eu", node="n1", pod="c", protection="soft"}', values: 300x10}
      - {series: 'memqos_floor_bytes{cluster="us", node="n1", pod="a", protection="hard"}', values: 100x10}
      - {series: 'memqos_allocatable_bytes{cluster="eu", node="n1"}', values: 1000x10}
      - {series: 'memqos_allocatable_bytes{cluster="us", node="n1"}', values: 200x10}
      - {series: 'memqos_judged_reclaim_bytes_total{cluster="eu", node="n1", pod="a", verdict="own_limit"}', values: 0+60x10}
      - {series: 'memqos_judged_reclaim_bytes_total{cluster="eu", node="n1", pod="b", verdict="own_limit"}', values: 0+120x10}
      - {series: 'memqos_oom_kills_total{cluster="eu", node="n1", pod="a", scope="pod"}', values: 0+1x10}
      - {series: 'memqos_finding{cluster="eu", node="n1", pod="a", kind="drift", severity="error"}', values: 1x10}
      - {series: 'memqos_finding{cluster="eu", node="n1", pod="b", kind="drift", severity="error"}', values: 1x10}
    promql_expr_test:
      - eval_time: 10m
        expr: '{__name__=~"(cluster|node):.+"}'
        exp_samples:
          - {labels: 'cluster:memqos_nodes:count{cluster="eu", policy="None"}', value: 2}
          - {labels: 'node:memqos_floor_bytes:sum{cluster="eu", node="n1", protection="hard"}', value: 250}
          - {labels: 'node:memqos_floor_bytes:sum{cluster="eu", node="n1", protection="soft"}', value: 300}
          - {labels: 'node:memqos_floor_bytes:sum{cluster="us", node="n1", protection="hard"}', value: 100}
          - {labels: 'node:memqos_hard_reserved:ratio{cluster="eu", node="n1"}', value: 0.25}
          - {labels: 'node:memqos_hard_reserved:ratio{cluster="us", node="n1"}', value: 0.5}
          - {labels: 'node:memqos_judged_reclaim_bytes:rate5m{cluster="eu", node="n1", verdict="own_limit"}', value: 3}
          - {labels: 'node:memqos_oom_kills:increase5m{cluster="eu", node="n1", scope="pod"}', value: 5}
          - {labels: 'node:memqos_finding:count{cluster="eu", node="n1", kind="drift", severity="error"}', value: 2}
