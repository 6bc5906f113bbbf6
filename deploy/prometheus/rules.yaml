# Scrape with job="memqos", a `node` label and honor_labels. A `cluster` label is kept if present.
# Series with an empty `pod` are the rest of the node. The runbooks are in docs/alerts.md.
groups:
  # A promise was broken.
  - name: memqos-promises
    rules:
      # The only alert that should wake someone. It leaves out kernel_breach: a faulty kernel is on
      # every node, and would page for each pod on the day that protection is turned on.
      - alert: MemQoSUnexpectedGuaranteedReclaim
        expr: |
          sum by (cluster, node, namespace, pod, container, verdict) (increase(
            memqos_unexpected_reclaim_bytes_total{verdict="misconfigured", qos_class="Guaranteed"}[5m]
          )) >= 8 * 2^20
        labels:
          severity: critical
        annotations:
          summary: A Guaranteed container lost memory that it was promised.
          description: >-
            {{ $labels.namespace }}/{{ $labels.pod }} (container {{ $labels.container }}) on
            {{ $labels.node }} lost about {{ $value | humanize1024 }}B from under its floor in 5
            minutes, because the cgroup files do not deliver that floor. On the node, run
            `memqos explain {{ $labels.namespace }}/{{ $labels.pod }}`.
          runbook_url: docs/alerts.md#memqosunexpectedguaranteedreclaim

      - alert: MemQoSSoftReservationBroken
        expr: |
          sum by (cluster, node, namespace, pod, container, verdict) (increase(
            memqos_unexpected_reclaim_bytes_total{verdict="misconfigured", qos_class="Burstable"}[5m]
          )) >= 8 * 2^20
        labels:
          severity: warning
        annotations:
          summary: A Burstable container lost memory from under its reservation.
          description: >-
            {{ $labels.namespace }}/{{ $labels.pod }} (container {{ $labels.container }}) on
            {{ $labels.node }} lost about {{ $value | humanize1024 }}B from under its floor in 5
            minutes, because the cgroup files do not deliver that floor. On the node, run
            `memqos explain {{ $labels.namespace }}/{{ $labels.pod }}`.
          runbook_url: docs/alerts.md#memqossoftreservationbroken

      # A correct kernel takes a little from a growing cgroup, so the loss must also be 1% of the
      # floor. `unless` keeps a container that has died, and so has no floor any more.
      - record: container:memqos_kernel_breach_bytes:increase5m
        expr: |
          sum by (cluster, node, namespace, pod, container) (
            increase(memqos_unexpected_reclaim_bytes_total{verdict="kernel_breach"}[5m])
          ) >= 8 * 2^20
          unless
          sum by (cluster, node, namespace, pod, container) (
            increase(memqos_unexpected_reclaim_bytes_total{verdict="kernel_breach"}[5m])
          ) < 0.01 * max by (cluster, node, namespace, pod, container) (memqos_floor_bytes)

      # Breaches come in bursts. The hour keeps them one alert.
      - alert: MemQoSKernelBreach
        expr: |
          count by (cluster) (max by (cluster, node) (
            max_over_time(container:memqos_kernel_breach_bytes:increase5m[1h])
          ))
        labels:
          severity: warning
        annotations:
          summary: The kernel took protected memory although the cgroup files were right.
          description: >-
            In the last hour the kernel ignored memory.min or memory.low on {{ $value }} node(s).
            {{ with printf
            "topk(1, max_over_time(container:memqos_kernel_breach_bytes:increase5m{cluster=%q}[1h]))"
            $labels.cluster | query }}{{ with first . -}}
            {{ .Labels.namespace }}/{{ .Labels.pod }} on {{ .Labels.node }} lost the most, about
            {{ .Value | humanize1024 }}B in 5 minutes. On that node, run
            `memqos explain {{ .Labels.namespace }}/{{ .Labels.pod }}`.{{ end }}{{ end }}
          runbook_url: docs/alerts.md#memqoskernelbreach

      # What a change of kubelet settings leaves behind has other kinds, and is never an error.
      # The range bridges a restart of the daemon.
      - alert: MemQoSLastingDrift
        expr: |
          max by (cluster, node, namespace, pod, kind) (max_over_time(
            memqos_finding{severity="error", kind=~"drift|protection_voided|protection_diluted"}[2m]
          ))
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Cgroup files have not matched the promise for 15 minutes.
          description: >-
            The finding {{ $labels.kind }} holds for
            {{ if $labels.pod }}{{ $labels.namespace }}/{{ $labels.pod }}{{ else }}a cgroup above
            the pods{{ end }} on {{ $labels.node }}. On the node, run `memqos check`.
          runbook_url: docs/alerts.md#memqoslastingdrift

      - alert: MemQoSRuntimeIgnoresSettings
        expr: |
          count by (cluster, kind) (max by (cluster, node, kind) (max_over_time(
            memqos_finding{severity="error", kind=~"runtime_ignores_settings|container_outside_pod"}[2m]
          )))
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The container runtime does not deliver what the kubelet asks for.
          description: >-
            The finding {{ $labels.kind }} holds on {{ $value }} node(s).
            {{ with printf "max_over_time(memqos_finding{cluster=%q, kind=%q}[2m])"
            $labels.cluster $labels.kind | query }}{{ with sortByLabel "node" . | first -}}
            One case is {{ .Labels.namespace }}/{{ .Labels.pod }} on {{ .Labels.node }}.
            On that node, run `memqos check`.{{ end }}{{ end }}
          runbook_url: docs/alerts.md#memqosruntimeignoressettings

  # For the owners of the pod: route these by `namespace`.
  - name: memqos-workloads
    rules:
      - alert: MemQoSOOMKill
        expr: |
          sum by (cluster, node, namespace, pod, container, scope) (
            increase(memqos_oom_kills_total{pod!="", scope=~"container|pod|unknown"}[15m])
          ) > 0
        labels:
          severity: info
        annotations:
          summary: A process in a pod was OOM-killed.
          description: >-
            The kernel killed a process of {{ $labels.namespace }}/{{ $labels.pod }} on
            {{ $labels.node }} at {{ if eq $labels.scope "unknown" }}a limit that memqos cannot see
            without BPF{{ else }}the {{ $labels.scope }}'s own limit{{ end }}. On the node, run
            `memqos explain {{ $labels.namespace }}/{{ $labels.pod }}`.
          runbook_url: docs/alerts.md#memqosoomkill

      - alert: MemQoSNodeOOMKill
        expr: |
          sum by (cluster, node, namespace, pod, container, scope) (
            increase(memqos_oom_kills_total{pod!="", scope=~"kubepods|node"}[15m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: A process in a pod was OOM-killed because its node ran out of memory.
          description: >-
            The kernel killed a process of {{ $labels.namespace }}/{{ $labels.pod }} on
            {{ $labels.node }} because {{ if eq $labels.scope "node" }}the node ran out of
            memory{{ else }}the node's pods reached the limit that they share{{ end }}. On the node,
            run `memqos explain {{ $labels.namespace }}/{{ $labels.pod }}`.
          runbook_url: docs/alerts.md#memqosnodeoomkill

      - alert: MemQoSOrderBroken
        expr: |
          sum by (cluster, node, namespace, pod, container, qos_class) (
            increase(memqos_oom_order_violations_total[15m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: An OOM kill passed over a pod of a lower QoS class.
          description: >-
            The kernel killed a process of the {{ $labels.qos_class }} pod
            {{ $labels.namespace }}/{{ $labels.pod }} on {{ $labels.node }} while pods of a lower
            class lived. On the node, run `memqos explain {{ $labels.namespace }}/{{ $labels.pod }}`.
          runbook_url: docs/alerts.md#memqosorderbroken

      - alert: MemQoSStuckThrottled
        expr: |
          max by (cluster, node, namespace, pod, container) (
            max_over_time(memqos_stuck{pod!="", reason="throttled"}[2m])
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A container is stuck at memory.high.
          description: >-
            {{ $labels.namespace }}/{{ $labels.pod }} (container {{ $labels.container }}) on
            {{ $labels.node }} spends much of its time asleep at memory.high. On the node, run
            `memqos explain {{ $labels.namespace }}/{{ $labels.pod }}`.
          runbook_url: docs/alerts.md#memqosstuckthrottled

      - alert: MemQoSThrashing
        expr: |
          max by (cluster, node, namespace, pod, container) (
            max_over_time(memqos_stuck{pod!="", reason="thrashing"}[2m])
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A container is thrashing at its limit.
          description: >-
            {{ $labels.namespace }}/{{ $labels.pod }} (container {{ $labels.container }}) on
            {{ $labels.node }} keeps reading back what its own limit made it drop. On the node, run
            `memqos explain {{ $labels.namespace }}/{{ $labels.pod }}`.
          runbook_url: docs/alerts.md#memqosthrashing

  # memqos itself.
  - name: memqos-health
    rules:
      # Each node is timed by itself. With `for` on the count, a rolling restart, in which some node
      # is always down, would look like one long outage.
      - record: node:memqos_down:for15m
        expr: |
          count by (cluster, node) (
            up{job="memqos"} == 0
            and max_over_time(up{job="memqos"}[15m]) == 0
            and up{job="memqos"} offset 15m
          )

      - alert: MemQoSDown
        expr: count by (cluster) (node:memqos_down:for15m)
        labels:
          severity: warning
        annotations:
          summary: memqos cannot be scraped.
          description: >-
            memqos has not answered for 15 minutes on {{ $value }} node(s).
            {{ with printf "node:memqos_down:for15m{cluster=%q}" $labels.cluster | query -}}
            On {{ sortByLabel "node" . | first | label "node" }}, run
            `systemctl status memqos`.{{ end }}
          runbook_url: docs/alerts.md#memqosdown

      - alert: MemQoSAbsent
        expr: absent(up{job="memqos"})
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Prometheus has no memqos targets.
          description: >-
            No target has job="memqos", so no node is watched. Look at Prometheus's targets, and on
            a node run `memqos doctor`.
          runbook_url: docs/alerts.md#memqosabsent

      # What cannot be traced stays so. The other signals come back by themselves after a boot or a
      # short outage of the API server, so each node gets 10 minutes for those.
      - record: node_signal:memqos_blind:info
        expr: |
          count by (cluster, node, signal) (
            memqos_signal_available{signal!~"psi|pods|promise|incident_log"} == 0
            or (
              memqos_signal_available{signal=~"pods|promise|incident_log"} == 0
              and max_over_time(memqos_signal_available[10m]) == 0
              and memqos_signal_available offset 10m
            )
          )

      - alert: MemQoSBlind
        expr: count by (cluster, signal) (node_signal:memqos_blind:info)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: memqos lacks a signal, so other alerts may stay silent.
          description: >-
            The signal `{{ $labels.signal }}` is missing on {{ $value }} node(s).
            {{ with printf "node_signal:memqos_blind:info{cluster=%q, signal=%q}"
            $labels.cluster $labels.signal | query -}}
            On {{ sortByLabel "node" . | first | label "node" }}, run `memqos doctor`.{{ end }}
          runbook_url: docs/alerts.md#memqosblind

      # Lost `changes` are repaired by a rescan, and kretprobes miss some `passes` in normal use.
      - alert: MemQoSRecordsLost
        expr: |
          sum by (cluster, node, kind) (
            increase(memqos_lost_records_total{kind=~"kills|tallies|floors|incidents"}[15m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: memqos had no room for some records.
          description: >-
            memqos on {{ $labels.node }} lost records of the kind `{{ $labels.kind }}`, so its counts
            or incidents are incomplete. On the node, run `journalctl -u memqos`.
          runbook_url: docs/alerts.md#memqosrecordslost

      - alert: MemQoSCorrectionsFailing
        expr: sum by (cluster, node, kind) (increase(memqos_corrections_total{result="failed"}[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: memqos cannot correct a cgroup file.
          description: >-
            Corrections of the kind `{{ $labels.kind }}` keep failing on {{ $labels.node }}. On the
            node, run `memqos events`.
          runbook_url: docs/alerts.md#memqoscorrectionsfailing

      - alert: MemQoSCompetingWriter
        expr: max by (cluster, node, namespace, pod) (memqos_finding{kind="competing_writer"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Another program keeps undoing memqos's corrections.
          description: >-
            Something keeps changing a file of
            {{ if $labels.pod }}{{ $labels.namespace }}/{{ $labels.pod }}{{ else }}a cgroup above
            the pods{{ end }} on {{ $labels.node }} back, so memqos leaves it alone for now. On the
            node, run `memqos events`.
          runbook_url: docs/alerts.md#memqoscompetingwriter

  - name: memqos-fleet
    rules:
      - record: cluster:memqos_nodes:count
        expr: count by (cluster, kubelet_version, policy, kernel, lru, mode) (memqos_node_info)

      - record: node:memqos_floor_bytes:sum
        expr: sum by (cluster, node, protection) (memqos_floor_bytes{protection!="none"})

      - record: node:memqos_hard_reserved:ratio
        expr: |
          sum by (cluster, node) (node:memqos_floor_bytes:sum{protection="hard"})
          / max by (cluster, node) (memqos_allocatable_bytes > 0)

      - record: node:memqos_judged_reclaim_bytes:rate5m
        expr: sum by (cluster, node, verdict) (rate(memqos_judged_reclaim_bytes_total[5m]))

      - record: node:memqos_oom_kills:increase5m
        expr: sum by (cluster, node, scope) (increase(memqos_oom_kills_total[5m]))

      - record: node:memqos_finding:count
        expr: count by (cluster, node, kind, severity) (memqos_finding)

      # One series for each node and reason, which is a finding's kind or kernel_breach.
      - record: node:memqos_unsafe_for_tiered_reservation:info
        expr: |
          group by (cluster, node, reason) (
            label_replace(
              memqos_finding{kind=~"kernel_ignores_min|runtime_ignores_settings|container_outside_pod|protection_voided|page_cache_oom_risk|reservation_too_large|reservation_holds_cache"},
              "reason", "$1", "kind", "(.+)"
            )
            or label_replace(
              max_over_time(container:memqos_kernel_breach_bytes:increase5m[1d])
              and on (cluster, node) memqos_node_info,
              "reason", "kernel_breach", "", ""
            )
          )
