# Metrics on the pod's address, for the Prometheus Operator. It needs two Secrets, memqos-server
# and memqos-scraper, made from the folders that ../make-certificates writes.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - pod-monitor.yaml
  - prometheus-rule.yaml
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: memqos
      spec:
        template:
          spec:
            containers:
              - name: memqos
                ports:
                  - {name: metrics, containerPort: 22570}
                volumeMounts:
                  - {name: tls, mountPath: /etc/memqos-tls, readOnly: true}
            volumes:
              - name: tls
                secret: {secretName: memqos-server, defaultMode: 256}
