# What kubectl flexor needs to read. It is bound to no one. It has no right to Secrets or ConfigMaps, and no exec.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flexor-view
rules:
- {apiGroups: [flexor.dev], resources: [flexdrivers, flexnodes, flextasks, flexuses, flexanswers], verbs: [get, list, watch]}
# A query only makes the agents describe their volumes.
- {apiGroups: [flexor.dev], resources: [flexqueries], verbs: [create, delete]}
- {apiGroups: [""], resources: [nodes, pods, persistentvolumeclaims], verbs: [get, list]}
# The rest is for doctor.
- {apiGroups: [""], resources: [namespaces, persistentvolumes], verbs: [list]}
- {apiGroups: [storage.k8s.io], resources: [csidrivers, csinodes, storageclasses, volumeattachments], verbs: [list]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [list]}
- {apiGroups: [apps], resources: [daemonsets, deployments], resourceNames: [flexor-agent, flexor-controller], verbs: [get]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [flexor-controller], verbs: [get]}
- {apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings], resourceNames: [flexor-agent], verbs: [get]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicies, validatingadmissionpolicybindings, mutatingadmissionpolicies]
  resourceNames: [flexor-agent-confinement, flexor-live]
  verbs: [get]
---
# An agent describes any folder that a query names, so flexor-view is not enough for that.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: flexor-folder-queries
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [flexor.dev], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [flexqueries]}
  validations:
  - expression: "!has(object.spec.folders) || authorizer.group('').resource('persistentvolumes').check('patch').allowed()"
    message: to ask about a node's folders, you need the right to patch PersistentVolumes
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: flexor-folder-queries
spec:
  policyName: flexor-folder-queries
  validationActions: [Deny]
