# What kubectl flexor needs to read. It is bound to no one. It has no right to Secrets or ConfigMaps, and no exec.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flexor-view
rules:
- {apiGroups: [flexor.dev], resources: [flexdrivers, flexnodes, flextasks, flexanswers], verbs: [get, list, watch]}
# A query only makes the agents describe their volumes.
- {apiGroups: [flexor.dev], resources: [flexqueries], verbs: [create, delete]}
- {apiGroups: [""], resources: [nodes, pods, persistentvolumeclaims], verbs: [get, list]}
# The rest is for doctor.
- {apiGroups: [""], resources: [namespaces, persistentvolumes], verbs: [list]}
- {apiGroups: [storage.k8s.io], resources: [csidrivers, csinodes, storageclasses, volumeattachments], verbs: [list]}
- {apiGroups: [apps], resources: [daemonsets, deployments], resourceNames: [flexor-agent, flexor-controller], verbs: [get]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [flexor-controller], verbs: [get]}
- {apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings], resourceNames: [flexor-agent], verbs: [get]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicies, validatingadmissionpolicybindings, mutatingadmissionpolicies]
  resourceNames: [flexor-agent-confinement, flexor-live]
  verbs: [get]
