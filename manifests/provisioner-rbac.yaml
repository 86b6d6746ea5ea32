# What the controller needs only for drivers. It is apart from the rest, so that an install with no drivers can leave it out.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flexor-provisioner
rules:
- {apiGroups: [""], resources: [persistentvolumes], verbs: [get, create, delete]}
# To ask the scheduler for another node, and to protect the source of a clone.
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, patch]}
# As the CSI snapshotter.
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, patch]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: flexor-provisioner
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flexor-provisioner}
subjects:
- {kind: ServiceAccount, name: flexor-controller, namespace: flexor-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: flexor-provisioner
  namespace: flexor-system
rules:
# The records of volumes that are being made or replaced.
- {apiGroups: [""], resources: [configmaps], verbs: [get, create, patch, delete]}
# The pods that pull drivers' roots.
- {apiGroups: [""], resources: [pods], verbs: [create, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: flexor-provisioner
  namespace: flexor-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: flexor-provisioner}
subjects:
- {kind: ServiceAccount, name: flexor-controller, namespace: flexor-system}
