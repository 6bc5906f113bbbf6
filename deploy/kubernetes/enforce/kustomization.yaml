# What `mode: enforce`, `memqos apply` and `memqos undo` need. On the system bus, root can do
# anything to the node. Without it, systemd would write its own values back over the corrections.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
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
                volumeMounts:
                  - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: false}
                  - {name: bus, mountPath: /run/dbus, readOnly: true}
            volumes:
              - name: bus
                hostPath: {path: /run/dbus, type: DirectoryOrCreate}
