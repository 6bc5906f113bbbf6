apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: memqos
  labels:
    app.kubernetes.io/name: memqos
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: memqos
  podMetricsEndpoints:
    - port: metrics
      # namespace, pod and container name the workload that a series is about.
      honorLabels: true
      scheme: https
      tlsConfig:
        serverName: memqos
        ca:
          secret: {name: memqos-scraper, key: ca.crt}
        cert:
          secret: {name: memqos-scraper, key: scraper.crt}
        keySecret: {name: memqos-scraper, key: scraper.key}
      relabelings:
        - {action: replace, targetLabel: job, replacement: memqos}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
        # So that a node's series go on when its pod is replaced.
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
        # Or series about the whole node would seem to be about memqos's own pod.
        - {action: labeldrop, regex: namespace|pod|container|endpoint}
