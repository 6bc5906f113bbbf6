apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: memqos
  labels:
    app.kubernetes.io/name: memqos
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: memqos
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
      maxSurge: 0 # A second daemon on a node refuses to start.
  template:
    metadata:
      labels:
        app.kubernetes.io/name: memqos
    spec:
      serviceAccountName: memqos
      # It must outlive the shortage that it reports.
      priorityClassName: system-node-critical
      # To find the kubelet and read its flags.
      hostPID: true
      enableServiceLinks: false
      tolerations:
        - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kubernetes.io/os, operator: In, values: [linux]}
                  # Give this label to nodes that run the systemd units.
                  - {key: memqos, operator: NotIn, values: [systemd]}
      containers:
        - name: memqos
          image: localhost/memqos:0.1.0
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          # Not Guaranteed: with memory.min at its limit, a pod can be killed for its page cache.
          resources:
            requests: {cpu: 10m, memory: 96Mi}
            limits: {memory: 256Mi}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            # The entry point mounts a private BPF file system (SYS_ADMIN), loads the programs
            # (PERFMON), and gives up all but BPF (SETPCAP) before the daemon starts.
            capabilities:
              drop: [ALL]
              add: [BPF, PERFMON, SETPCAP, SYS_ADMIN]
            seccompProfile:
              type: RuntimeDefault
            # The runtime's profile forbids every mount.
            appArmorProfile:
              type: Unconfined
          livenessProbe:
            exec:
              command: [memqos-entrypoint, probe]
            periodSeconds: 15
            timeoutSeconds: 15
            failureThreshold: 2
          volumeMounts:
            - {name: config, mountPath: /etc/memqos, readOnly: true}
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
            - {name: state, mountPath: /var/lib/memqos}
            - {name: socket, mountPath: /run/memqos}
      volumes:
        - name: config
          configMap: {name: memqos}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: state
          hostPath: {path: /var/lib/memqos, type: DirectoryOrCreate}
        # Where the units have their socket too, so that neither starts beside the other.
        - name: socket
          hostPath: {path: /run/memqos, type: DirectoryOrCreate}
