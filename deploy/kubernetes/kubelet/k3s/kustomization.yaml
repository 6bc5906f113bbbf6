# k3s 1.32 and later. Not /etc/rancher/k3s, which holds its token: flags come from the Node.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet}
    patch: |
      - op: add
        path: /spec/template/spec/volumes/-
        value:
          name: kubelet
          hostPath: {path: /var/lib/rancher/k3s/agent/etc/kubelet.conf.d, type: Directory}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value:
          name: kubelet
          mountPath: /var/lib/rancher/k3s/agent/etc/kubelet.conf.d
          readOnly: true
