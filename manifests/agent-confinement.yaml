# RBAC cannot say "its own node". The token of an agent's pod names the node, and this policy holds it to that.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: flexor-agent-confinement
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [flexor.dev], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [flexnodes, flexnodes/status, flextasks, flextasks/status, flexanswers]}
    - {apiGroups: [flexor.dev], apiVersions: ["*"], operations: [CREATE, DELETE], resources: [flexuses]}
    - {apiGroups: [storage.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [csistoragecapacities]}
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [events]}
  matchConditions:
  - name: from-an-agent
    expression: request.userInfo.username == 'system:serviceaccount:flexor-system:flexor-agent'
  variables:
  - name: own
    expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
  - name: subjects
    expression: >-
      request.operation == 'DELETE' ? [string(dyn(oldObject).spec.node)]
      : request.resource.resource == 'csistoragecapacities' ? [oldObject.metadata.?annotations[?'flexor.dev/node'].orValue('')]
      : request.resource.resource in ['flexanswers', 'flextasks', 'flexuses'] ? [string(dyn(object).spec.node)]
      : request.resource.resource != 'events' ? [request.name]
      : (request.operation == 'UPDATE' ? [object, oldObject] : [object]).map(event, string(event.?source.?host.orValue('')))
  validations:
  - expression: variables.own != '' && variables.subjects.all(subject, subject == variables.own)
    message: an agent may write only its own node's FlexNode, FlexTasks, FlexUses, capacities and events, and answer only for that node
    reason: Forbidden
  - expression: >-
      request.resource.resource != 'flexanswers' || !has(object.metadata.finalizers) &&
      object.metadata.?ownerReferences.orValue([]).map(owner, owner.apiVersion + '/' + owner.kind) == ['flexor.dev/v1alpha1/FlexQuery'] &&
      object.metadata.name == object.metadata.ownerReferences[0].uid + '.' + variables.own
    message: an answer must belong to one FlexQuery, and be named after that query's UID and its node
    reason: Forbidden
  - expression: >-
      request.resource.resource != 'flexuses' || request.operation != 'CREATE' ||
      !has(object.metadata.finalizers) && !has(object.metadata.annotations) && !has(object.metadata.ownerReferences) &&
      object.metadata.name.substring(object.metadata.name.indexOf('.') + 1) == variables.own
    message: a FlexUse must be named after its node, and have no finalizer, annotation or owner
    reason: Forbidden
  - expression: >-
      request.resource.resource != 'csistoragecapacities' ||
      !has(object.metadata.finalizers) && object.metadata.labels == oldObject.metadata.labels &&
      object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
      [object, oldObject].all(own, own.metadata.annotations.all(key, key == 'flexor.dev/warning'
        ? size(own.metadata.annotations[key]) <= 1024
        : object.metadata.annotations[?key] == oldObject.metadata.annotations[?key]))
    message: an agent may change only the figure and the warning of a CSIStorageCapacity
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: flexor-agent-confinement
spec:
  policyName: flexor-agent-confinement
  validationActions: [Deny]
