apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flexor-agent-reader
rules:
- {apiGroups: [""], resources: [pods, secrets, configmaps, nodes], verbs: [list, watch]}
- {apiGroups: [certificates.k8s.io], resources: [clustertrustbundles], verbs: [list, watch]}
# For the volumes of mount.flexor.dev, and for the old size that a driver's expandfs is told.
- {apiGroups: [""], resources: [persistentvolumes, persistentvolumeclaims], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: flexor-agent-reader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flexor-agent-reader}
subjects:
- {kind: ServiceAccount, name: flexor-agent, namespace: flexor-system}
