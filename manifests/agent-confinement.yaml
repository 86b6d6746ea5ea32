# RBAC cannot say "its own node". The token of an agent's pod names the node, and this policy holds it to that.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: flexor-agent-confinement
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [flexor.dev], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [flexnodes, flexnodes/status]}
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [events]}
  matchConditions:
  - name: from-an-agent
    expression: request.userInfo.username == 'system:serviceaccount:flexor-system:flexor-agent'
  variables:
  - name: own
    expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
  - name: subject
    expression: "request.resource.resource == 'events' ? object.?source.?host.orValue('') : request.name"
  validations:
  - expression: variables.own != '' && variables.own == variables.subject
    message: an agent may write only its own node's FlexNode and events
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: flexor-agent-confinement
spec:
  policyName: flexor-agent-confinement
  validationActions: [Deny]
