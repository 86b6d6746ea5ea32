# No right to Pods, Secrets, ConfigMaps or tokens: the agent reads those as its node.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: flexor-agent
  namespace: flexor-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flexor-agent
rules:
- {apiGroups: [flexor.dev], resources: [flexdrivers, flexnodes], verbs: [list, watch]}
# get is to confirm a delete or a detach just before it runs.
- {apiGroups: [flexor.dev], resources: [flextasks], verbs: [get, list, watch]}
- {apiGroups: [flexor.dev], resources: [flexnodes/status, flextasks/status], verbs: [patch]}
# To record the shares that its node has mounted.
- {apiGroups: [flexor.dev], resources: [flexuses], verbs: [list, watch, create, delete]}
# For kubectl flexor. An agent cannot read another's answer.
- {apiGroups: [flexor.dev], resources: [flexqueries], verbs: [list, watch]}
- {apiGroups: [flexor.dev], resources: [flexanswers], verbs: [create]}
# For inlineVolumes.namespaceSelector.
- {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: flexor-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flexor-agent}
subjects:
- {kind: ServiceAccount, name: flexor-agent, namespace: flexor-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: flexor-agent
  namespace: flexor-system
rules:
- {apiGroups: [apps], resources: [controllerrevisions], verbs: [get]}
- {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [list, watch, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: flexor-agent
  namespace: flexor-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: flexor-agent}
subjects:
- {kind: ServiceAccount, name: flexor-agent, namespace: flexor-system}
