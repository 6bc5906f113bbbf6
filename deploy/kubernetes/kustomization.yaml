# memqos as a DaemonSet, for nodes where no unit can be installed: kubectl apply -k THIS_FOLDER
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: memqos

resources:
  - rbac.yaml
  - daemonset.yaml

images:
  - name: localhost/memqos
    newName: localhost/memqos # Where you pushed it.

# The name carries a hash, so a change to the file replaces the pods.
configMapGenerator:
  - name: memqos
    files: [config.yaml]

components:
  - kubelet/kubeadm # Or kubelet/eks, or kubelet/k3s.
  # Each of these goes with its lines in config.yaml.
  # - monitoring
  # - events
  # - enforce
