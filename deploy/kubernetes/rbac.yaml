apiVersion: v1
kind: Namespace
metadata:
  name: memqos
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: memqos
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: memqos
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: memqos
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: memqos
subjects:
  - kind: ServiceAccount
    name: memqos
