in_cluster: true

# With the component `monitoring`:
# listen: "0.0.0.0:22570"
# tls:
#   certificate: /etc/memqos-tls/server.crt
#   key: /etc/memqos-tls/server.key
#   client_ca: /etc/memqos-tls/ca.crt

# With the component `events`:
# pod_events: true

# With the component `enforce`:
# mode: enforce
