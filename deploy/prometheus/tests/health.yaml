rule_files: [../rules.yaml]
tests:
  - name: nodes that stay down are one alert
    interval: 1m
    input_series:
      - {series: 'up{job="memqos", cluster="eu", node="n1"}', values: 1x30}
      - {series: 'up{job="memqos", cluster="eu", node="n3"}', values: 0x30}
      - {series: 'up{job="memqos", cluster="eu", node="n2"}', values: 1 0x30}
      - {series: 'up{job="other", cluster="eu", node="n1"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 14m, alertname: MemQoSDown, exp_alerts: []}
      - {eval_time: 20m, alertname: MemQoSAbsent, exp_alerts: []}
      - eval_time: 20m
        alertname: MemQoSDown
        exp_alerts:
          - exp_labels: {severity: warning, cluster: eu}
            exp_annotations:
              summary: memqos cannot be scraped.
              description: >-
                memqos has not answered for 15 minutes on 2 node(s). On n2, run
                `systemctl status memqos`.
              runbook_url: docs/alerts.md#memqosdown

  - name: no targets at all
    interval: 1m
    input_series:
      - {series: 'up{job="other", node="n1"}', values: 1x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: MemQoSAbsent
        exp_alerts:
          - exp_labels: {severity: warning, job: memqos}
            exp_annotations:
              summary: Prometheus has no memqos targets.
              description: >-
                No target has job="memqos", so no node is watched. Look at Prometheus's targets, and
                on a node run `memqos doctor`.
              runbook_url: docs/alerts.md#memqosabsent

  - name: blindness is one alert for each signal, and PSI is none
    interval: 1m
    input_series:
      - {series: 'memqos_signal_available{node="n1", signal="reclaim"}', values: 0x20}
      - {series: 'memqos_signal_available{node="n2", signal="reclaim"}', values: 0x20}
      - {series: 'memqos_signal_available{node="n3", signal="reclaim"}', values: 1x20}
      - {series: 'memqos_signal_available{node="n3", signal="pods"}', values: 1 0x20}
      - {series: 'memqos_signal_available{node="n3", signal="psi"}', values: 0x20}
    promql_expr_test:
      - eval_time: 5m
        expr: count by (signal) (ALERTS{alertname="MemQoSBlind", alertstate="firing"})
        exp_samples: [{labels: '{signal="reclaim"}', value: 1}]
    alert_rule_test:
      - {eval_time: 4m, alertname: MemQoSBlind, exp_alerts: []}
      - eval_time: 20m
        alertname: MemQoSBlind
        exp_alerts:
          - exp_labels: {severity: warning, signal: reclaim}
            exp_annotations:
              summary: memqos lacks a signal, so other alerts may stay silent.
              description: The signal `reclaim` is missing on 2 node(s). On n1, run `memqos doctor`.
              runbook_url: docs/alerts.md#memqosblind
          - exp_labels: {severity: warning, signal: pods}
            exp_annotations:
              summary: memqos lacks a signal, so other alerts may stay silent.
              description: The signal `pods` is missing on 1 node(s). On n3, run `memqos doctor`.
              runbook_url: docs/alerts.md#memqosblind

  - name: only losses that nothing repairs
    interval: 1m
    input_series:
      - {series: 'memqos_lost_records_total{node="n1", kind="kills"}', values: 0x30 3x30}
      - {series: 'memqos_lost_records_total{node="n1", kind="tallies"}', values: 7x60}
      - {series: 'memqos_lost_records_total{node="n1", kind="changes"}', values: 0+9x60}
      - {series: 'memqos_lost_records_total{node="n1", kind="passes"}', values: 0+9x60}
    alert_rule_test:
      - eval_time: 31m
        alertname: MemQoSRecordsLost
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, kind: kills}
            exp_annotations:
              summary: memqos had no room for some records.
              description: >-
                memqos on n1 lost records of the kind `kills`, so its counts or incidents are
                incomplete. On the node, run `journalctl -u memqos`.
              runbook_url: docs/alerts.md#memqosrecordslost
      - {eval_time: 50m, alertname: MemQoSRecordsLost, exp_alerts: []}

  - name: corrections that keep failing or being undone
    interval: 1m
    input_series:
      - {series: 'memqos_corrections_total{node="n1", kind="drift", result="failed"}', values: 0+2x20}
      - {series: 'memqos_corrections_total{node="n2", kind="drift", result="failed"}', values: 0 40x20}
      - {series: 'memqos_corrections_total{node="n2", kind="drift", result="applied"}', values: 0+2x20}
      - series: memqos_finding{node="n1", namespace="shop", pod="db", container="app", kind="competing_writer", severity="warning"}
        values: 1x10 stale
    alert_rule_test:
      - {eval_time: 5m, alertname: MemQoSCorrectionsFailing, exp_alerts: []}
      - eval_time: 11m
        alertname: MemQoSCorrectionsFailing
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, kind: drift}
            exp_annotations:
              summary: memqos cannot correct a cgroup file.
              description: >-
                Corrections of the kind `drift` keep failing on n1. On the node, run `memqos events`.
              runbook_url: docs/alerts.md#memqoscorrectionsfailing
      - eval_time: 5m
        alertname: MemQoSCompetingWriter
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, namespace: shop, pod: db}
            exp_annotations:
              summary: Another program keeps undoing memqos's corrections.
              description: >-
                Something keeps changing a file of shop/db on n1 back, so memqos leaves it alone for
                now. On the node, run `memqos events`.
              runbook_url: docs/alerts.md#memqoscompetingwriter
      - {eval_time: 12m, alertname: MemQoSCompetingWriter, exp_alerts: []}
