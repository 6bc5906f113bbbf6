# Only the file: its folder also holds the kubelet's key and every pod's secrets.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet}
    patch: |
      - op: add
        path: /spec/template/spec/volumes/-
        value:
          name: kubelet
          hostPath: {path: /var/lib/kubelet/config.yaml, type: File}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value:
          name: kubelet
          mountPath: /var/lib/kubelet/config.yaml
          readOnly: true
