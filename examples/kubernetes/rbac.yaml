# All that `--runner kubernetes` needs, in a namespace of its own.
apiVersion: v1
kind: Namespace
metadata:
  name: envbuild
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: envbuild, namespace: envbuild}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: envbuild, namespace: envbuild}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, list, watch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list]}  # to say why a Job got no pod
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: envbuild, namespace: envbuild}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: envbuild}
subjects: [{kind: ServiceAccount, name: envbuild, namespace: envbuild}]
---
# Optional. Without it, models of one compute capability can't be told apart, and no GPU run is kept for the next time.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: envbuild-nodes}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: envbuild-nodes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: envbuild-nodes}
subjects: [{kind: ServiceAccount, name: envbuild, namespace: envbuild}]
---
# The suite needs no network, and under Docker it has none.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: envbuild, namespace: envbuild}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/managed-by: envbuild}
  policyTypes: [Ingress, Egress]
