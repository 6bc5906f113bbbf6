rule_files: [../rules.yaml]
tests:
  - name: misconfigured reclaim pages for Guaranteed and warns for Burstable
    interval: 1m
    input_series:
      - series: memqos_unexpected_reclaim_bytes_total{cluster="eu", node="n1", namespace="shop", pod="db", container="app", qos_class="Guaranteed", verdict="misconfigured"}
        values: 0+2097152x10 20971520x10
      - series: memqos_unexpected_reclaim_bytes_total{cluster="eu", node="n1", namespace="shop", pod="web", container="app", qos_class="Burstable", verdict="misconfigured"}
        values: 0+4194304x10 41943040x10
    alert_rule_test:
      - eval_time: 10m
        alertname: MemQoSUnexpectedGuaranteedReclaim
        exp_alerts:
          - exp_labels: {severity: critical, cluster: eu, node: n1, namespace: shop, pod: db, container: app, verdict: misconfigured}
            exp_annotations:
              summary: A Guaranteed container lost memory that it was promised.
              description: >-
                shop/db (container app) on n1 lost about 10MiB from under its floor in 5 minutes,
                because the cgroup files do not deliver that floor. On the node, run
                `memqos explain shop/db`.
              runbook_url: docs/alerts.md#memqosunexpectedguaranteedreclaim
      - eval_time: 10m
        alertname: MemQoSSoftReservationBroken
        exp_alerts:
          - exp_labels: {severity: warning, cluster: eu, node: n1, namespace: shop, pod: web, container: app, verdict: misconfigured}
            exp_annotations:
              summary: A Burstable container lost memory from under its reservation.
              description: >-
                shop/web (container app) on n1 lost about 20MiB from under its floor in 5 minutes,
                because the cgroup files do not deliver that floor. On the node, run
                `memqos explain shop/web`.
              runbook_url: docs/alerts.md#memqossoftreservationbroken
      - {eval_time: 10m, alertname: MemQoSKernelBreach, exp_alerts: []}
      - {eval_time: 16m, alertname: MemQoSUnexpectedGuaranteedReclaim, exp_alerts: []}
      - {eval_time: 16m, alertname: MemQoSSoftReservationBroken, exp_alerts: []}

  - name: a new series that jumps by 8 MiB pages at once
    interval: 1m
    input_series:
      - series: memqos_unexpected_reclaim_bytes_total{node="n1", namespace="shop", pod="db", container="app", qos_class="Guaranteed", verdict="misconfigured"}
        values: _ _ _ 0 8388608 stale
    promql_expr_test:
      - eval_time: 4m
        expr: count by (pod) (ALERTS{alertstate="firing", severity="critical"})
        exp_samples: [{labels: '{pod="db"}', value: 1}]

  - name: small losses are no harm, and do not add up across containers
    interval: 1m
    input_series:
      - series: memqos_unexpected_reclaim_bytes_total{node="n1", namespace="shop", pod="db", container="app", qos_class="Guaranteed", verdict="misconfigured"}
        values: 0+1572864x14
      - series: memqos_unexpected_reclaim_bytes_total{node="n1", namespace="shop", pod="db", container="proxy", qos_class="Guaranteed", verdict="misconfigured"}
        values: 0+1572864x14
      - series: memqos_unexpected_reclaim_bytes_total{node="n1", namespace="shop", pod="web", container="app", qos_class="Burstable", verdict="misconfigured"}
        values: 0+1572864x14
      - series: memqos_unexpected_reclaim_bytes_total{node="n1", namespace="shop", pod="db", container="app", qos_class="Guaranteed", verdict="kernel_breach"}
        values: 0+1572864x14
      # 20 MiB in 5 minutes, of a 4 GiB floor.
      - series: memqos_unexpected_reclaim_bytes_total{node="n1", namespace="shop", pod="big", container="app", qos_class="Guaranteed", verdict="kernel_breach"}
        values: 0+4194304x14
      - series: memqos_floor_bytes{node="n1", namespace="shop", pod="big", container="app", qos_class="Guaranteed", protection="hard"}
        values: 4294967296x14
    promql_expr_test:
      - eval_time: 14m
        expr: count_over_time(ALERTS{alertname!="MemQoSAbsent"}[1h])
        exp_samples: []

  - name: a faulty kernel is one warning for each cluster, and pages nobody
    interval: 1m
    input_series:
      - series: memqos_unexpected_reclaim_bytes_total{cluster="eu", node="n1", namespace="shop", pod="db", container="app", qos_class="Guaranteed", verdict="kernel_breach"}
        values: 0+4194304x10
      - series: memqos_unexpected_reclaim_bytes_total{cluster="eu", node="n1", namespace="shop", pod="web", container="app", qos_class="Burstable", verdict="kernel_breach"}
        values: 0+4194304x10
      - series: memqos_unexpected_reclaim_bytes_total{cluster="eu", node="n2", namespace="shop", pod="cache", container="app", qos_class="Guaranteed", verdict="kernel_breach"}
        values: 0+8388608x10
      - series: memqos_floor_bytes{cluster="eu", node="n2", namespace="shop", pod="cache", container="app", qos_class="Guaranteed", protection="hard"}
        values: 134217728x10
      - series: memqos_unexpected_reclaim_bytes_total{cluster="us", node="n1", namespace="mail", pod="queue", container="app", qos_class="Guaranteed", verdict="kernel_breach"}
        values: 0+2097152x10
    alert_rule_test:
      - eval_time: 40m
        alertname: MemQoSKernelBreach
        exp_alerts:
          - exp_labels: {severity: warning, cluster: eu}
            exp_annotations:
              summary: The kernel took protected memory although the cgroup files were right.
              description: >-
                In the last hour the kernel ignored memory.min or memory.low on 2 node(s).
                shop/cache on n2 lost the most, about 40MiB in 5 minutes. On that node, run
                `memqos explain shop/cache`.
              runbook_url: docs/alerts.md#memqoskernelbreach
          - exp_labels: {severity: warning, cluster: us}
            exp_annotations:
              summary: The kernel took protected memory although the cgroup files were right.
              description: >-
                In the last hour the kernel ignored memory.min or memory.low on 1 node(s).
                mail/queue on n1 lost the most, about 10MiB in 5 minutes. On that node, run
                `memqos explain mail/queue`.
              runbook_url: docs/alerts.md#memqoskernelbreach
      - {eval_time: 10m, alertname: MemQoSUnexpectedGuaranteedReclaim, exp_alerts: []}
      - {eval_time: 10m, alertname: MemQoSSoftReservationBroken, exp_alerts: []}
      - {eval_time: 80m, alertname: MemQoSKernelBreach, exp_alerts: []}

  - name: errors that last, through a restart of the daemon
    interval: 1m
    input_series:
      - series: memqos_finding{node="n1", namespace="shop", pod="db", container="app", kind="drift", severity="error"}
        values: 1x7 stale 1x10
      - series: memqos_finding{node="n2", kind="protection_voided", severity="error"}
        values: 1x20
      - series: memqos_finding{node="n3", kind="drift", severity="error"}
        values: 1x9 stale
      - series: memqos_finding{node="n4", kind="drift", severity="warning"}
        values: 1x20
      - series: memqos_finding{node="n6", namespace="shop", pod="web", container="app", kind="runtime_ignores_settings", severity="error"}
        values: 1x20
      - series: memqos_finding{node="n5", namespace="shop", pod="cart", container="app", kind="runtime_ignores_settings", severity="error"}
        values: 1x20
    alert_rule_test:
      - {eval_time: 14m, alertname: MemQoSLastingDrift, exp_alerts: []}
      - {eval_time: 14m, alertname: MemQoSRuntimeIgnoresSettings, exp_alerts: []}
      - eval_time: 15m
        alertname: MemQoSLastingDrift
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, namespace: shop, pod: db, kind: drift}
            exp_annotations:
              summary: Cgroup files have not matched the promise for 15 minutes.
              description: The finding drift holds for shop/db on n1. On the node, run `memqos check`.
              runbook_url: docs/alerts.md#memqoslastingdrift
          - exp_labels: {severity: warning, node: n2, kind: protection_voided}
            exp_annotations:
              summary: Cgroup files have not matched the promise for 15 minutes.
              description: >-
                The finding protection_voided holds for a cgroup above the pods on n2. On the node,
                run `memqos check`.
              runbook_url: docs/alerts.md#memqoslastingdrift
      - eval_time: 15m
        alertname: MemQoSRuntimeIgnoresSettings
        exp_alerts:
          - exp_labels: {severity: warning, kind: runtime_ignores_settings}
            exp_annotations:
              summary: The container runtime does not deliver what the kubelet asks for.
              description: >-
                The finding runtime_ignores_settings holds on 2 node(s). One case is shop/cart on
                n5. On that node, run `memqos check`.
              runbook_url: docs/alerts.md#memqosruntimeignoressettings
