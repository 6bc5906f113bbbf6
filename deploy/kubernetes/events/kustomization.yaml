# What `pod_events: true` needs.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: ClusterRole}
    patch: |
      - op: add
        path: /rules/-
        value: {apiGroups: [""], resources: [events], verbs: [create, patch]}
