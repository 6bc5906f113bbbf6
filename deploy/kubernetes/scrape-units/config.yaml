# For /etc/memqos/config.yaml on each node. Use "[::]:22570" where nodes have IPv6 addresses.
listen: "0.0.0.0:22570"
tls:
  certificate: /etc/memqos/tls/server.crt
  key: /etc/memqos/tls/server.key
  client_ca: /etc/memqos/tls/ca.crt
