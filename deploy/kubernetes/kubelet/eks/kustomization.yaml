# Amazon Linux 2023 keeps config.json and config.json.d here.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet}
    patch: |
      - op: add
        path: /spec/template/spec/volumes/-
        value:
          name: kubelet
          hostPath: {path: /etc/kubernetes/kubelet, type: Directory}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value:
          name: kubelet
          mountPath: /etc/kubernetes/kubelet
          readOnly: true
