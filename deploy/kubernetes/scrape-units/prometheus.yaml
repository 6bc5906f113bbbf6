# For a Prometheus in the cluster, to scrape the systemd install on every node. Name this file
# under scrape_config_files. Prometheus's service account must be able to list and watch nodes.
scrape_configs:
  - job_name: memqos
    honor_labels: true
    kubernetes_sd_configs:
      - role: node
    scheme: https
    tls_config:
      server_name: memqos
      ca_file: /etc/prometheus/secrets/memqos-scraper/ca.crt
      cert_file: /etc/prometheus/secrets/memqos-scraper/scraper.crt
      key_file: /etc/prometheus/secrets/memqos-scraper/scraper.key
    relabel_configs:
      - action: keep
        source_labels: [__meta_kubernetes_node_label_kubernetes_io_os]
        regex: linux
      # Discovery gives the kubelet's port.
      - source_labels: [__address__]
        regex: (.+):\d+
        target_label: __address__
        replacement: $1:22570
      - source_labels: [__meta_kubernetes_node_name]
        target_label: node
