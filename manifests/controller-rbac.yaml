apiVersion: v1
kind: ServiceAccount
metadata:
  name: flexor-controller
  namespace: flexor-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flexor-controller
rules:
# patch is for its finalizer.
- {apiGroups: [flexor.dev], resources: [flexdrivers], verbs: [list, watch, patch]}
- {apiGroups: [flexor.dev], resources: [flexdrivers/status], verbs: [patch]}
- {apiGroups: [flexor.dev], resources: [flexnodes, flextasks], verbs: [list, watch, create, patch, delete]}
# delete is for the records of a node that is out of service.
- {apiGroups: [flexor.dev], resources: [flexuses], verbs: [list, watch, delete]}
# To say that an agent is unreachable.
- {apiGroups: [flexor.dev], resources: [flexnodes/status], verbs: [patch]}
# To delete what an interrupted kubectl flexor leaves.
- {apiGroups: [flexor.dev], resources: [flexqueries, flexanswers], verbs: [list, delete]}
# patch is for the ready labels and the startup taint.
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
# As the CSI attacher, resizer and provisioner.
- {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
# To turn storageCapacity on, once each class has its CSIStorageCapacity.
- {apiGroups: [storage.k8s.io], resources: [csidrivers], resourceNames: [flex.flexor.dev], verbs: [list, watch, patch]}
- {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [get, list, watch, patch]}
- {apiGroups: [storage.k8s.io], resources: [volumeattachments/status], verbs: [patch]}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [list, watch, patch]}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [list, watch]}
- {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots, volumesnapshotcontents, volumesnapshotclasses], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: flexor-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flexor-controller}
subjects:
- {kind: ServiceAccount, name: flexor-controller, namespace: flexor-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: flexor-controller
  namespace: flexor-system
rules:
# The agents' readiness, and drivers' sources.
- {apiGroups: [""], resources: [pods, configmaps], verbs: [list, watch]}
- {apiGroups: [apps], resources: [controllerrevisions], verbs: [list, watch, create, delete]}
- {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [list, watch, create, delete]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [flexor-controller], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: flexor-controller
  namespace: flexor-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: flexor-controller}
subjects:
- {kind: ServiceAccount, name: flexor-controller, namespace: flexor-system}
