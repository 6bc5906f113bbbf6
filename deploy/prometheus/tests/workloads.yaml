rule_files: [../rules.yaml]
tests:
  - name: one OOM kill is enough, and its scope decides whose problem it is
    interval: 1m
    input_series:
      - series: memqos_oom_kills_total{node="n1", namespace="shop", pod="job", container="app", scope="container"}
        values: _ _ 0 1x30
      - series: memqos_oom_kills_total{node="n2", namespace="shop", pod="web", container="app", scope="unknown"}
        values: _ _ 0 1x30
      - series: memqos_oom_kills_total{node="n1", namespace="shop", pod="db", container="app", scope="node"}
        values: _ _ 0 1x30
      - series: memqos_oom_kills_total{node="n2", namespace="shop", pod="cart", container="app", scope="kubepods"}
        values: _ _ 0 1x30
      - series: memqos_oom_order_violations_total{node="n1", namespace="shop", pod="db", container="app", qos_class="Guaranteed"}
        values: _ _ 0 1x30
      - series: memqos_oom_kills_total{node="n1", namespace="shop", pod="calm", container="app", scope="container"}
        values: 0x30
      # Outside the pods, such as a service at its own MemoryMax.
      - series: memqos_oom_kills_total{node="n1", scope="node"}
        values: 0+1x30
    alert_rule_test:
      - eval_time: 3m
        alertname: MemQoSOOMKill
        exp_alerts:
          - exp_labels: {severity: info, node: n1, namespace: shop, pod: job, container: app, scope: container}
            exp_annotations:
              summary: A process in a pod was OOM-killed.
              description: >-
                The kernel killed a process of shop/job on n1 at the container's own limit. On the
                node, run `memqos explain shop/job`.
              runbook_url: docs/alerts.md#memqosoomkill
          - exp_labels: {severity: info, node: n2, namespace: shop, pod: web, container: app, scope: unknown}
            exp_annotations:
              summary: A process in a pod was OOM-killed.
              description: >-
                The kernel killed a process of shop/web on n2 at a limit that memqos cannot see
                without BPF. On the node, run `memqos explain shop/web`.
              runbook_url: docs/alerts.md#memqosoomkill
      - eval_time: 3m
        alertname: MemQoSNodeOOMKill
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, namespace: shop, pod: db, container: app, scope: node}
            exp_annotations:
              summary: A process in a pod was OOM-killed because its node ran out of memory.
              description: >-
                The kernel killed a process of shop/db on n1 because the node ran out of memory. On
                the node, run `memqos explain shop/db`.
              runbook_url: docs/alerts.md#memqosnodeoomkill
          - exp_labels: {severity: warning, node: n2, namespace: shop, pod: cart, container: app, scope: kubepods}
            exp_annotations:
              summary: A process in a pod was OOM-killed because its node ran out of memory.
              description: >-
                The kernel killed a process of shop/cart on n2 because the node's pods reached the
                limit that they share. On the node, run `memqos explain shop/cart`.
              runbook_url: docs/alerts.md#memqosnodeoomkill
      - eval_time: 3m
        alertname: MemQoSOrderBroken
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, namespace: shop, pod: db, container: app, qos_class: Guaranteed}
            exp_annotations:
              summary: An OOM kill passed over a pod of a lower QoS class.
              description: >-
                The kernel killed a process of the Guaranteed pod shop/db on n1 while pods of a
                lower class lived. On the node, run `memqos explain shop/db`.
              runbook_url: docs/alerts.md#memqosorderbroken
      - {eval_time: 20m, alertname: MemQoSOOMKill, exp_alerts: []}
      - {eval_time: 20m, alertname: MemQoSNodeOOMKill, exp_alerts: []}
      - {eval_time: 20m, alertname: MemQoSOrderBroken, exp_alerts: []}

  - name: only a stall that lasts is an alert
    interval: 1m
    input_series:
      - series: memqos_stuck{node="n1", namespace="shop", pod="web", container="app", reason="throttled"}
        values: 1x2 stale 1x20
      - series: memqos_stuck{node="n1", namespace="shop", pod="db", container="app", reason="thrashing"}
        values: 1x20
      - series: memqos_stuck{node="n1", namespace="shop", pod="brief", container="app", reason="throttled"}
        values: 1 1 stale
      - series: memqos_stuck{node="n1", namespace="shop", pod="backup", container="app", reason="thrashing"}
        values: 1x10 stale
    alert_rule_test:
      - {eval_time: 4m, alertname: MemQoSStuckThrottled, exp_alerts: []}
      - eval_time: 5m
        alertname: MemQoSStuckThrottled
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, namespace: shop, pod: web, container: app}
            exp_annotations:
              summary: A container is stuck at memory.high.
              description: >-
                shop/web (container app) on n1 spends much of its time asleep at memory.high. On the
                node, run `memqos explain shop/web`.
              runbook_url: docs/alerts.md#memqosstuckthrottled
      - {eval_time: 14m, alertname: MemQoSThrashing, exp_alerts: []}
      - eval_time: 15m
        alertname: MemQoSThrashing
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, namespace: shop, pod: db, container: app}
            exp_annotations:
              summary: A container is thrashing at its limit.
              description: >-
                shop/db (container app) on n1 keeps reading back what its own limit made it drop. On
                the node, run `memqos explain shop/db`.
              runbook_url: docs/alerts.md#memqosthrashing
