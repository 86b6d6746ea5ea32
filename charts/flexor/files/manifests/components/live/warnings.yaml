# Warns of a label or an annotation that the policy flexor-live will not read as its author meant. It refuses nothing.
# Workloads are checked too, because nobody sees the warnings about the pods that a controller creates.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: flexor-live-warnings
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [namespaces]}
    - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deployments, statefulsets, daemonsets]}
    - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [jobs, cronjobs]}
  variables:
  - name: pod
    expression: >-
      object.kind in ['Pod', 'Namespace'] ? dyn(object)
      : object.kind == 'CronJob' ? dyn(object).spec.jobTemplate.spec.template : dyn(object).spec.template
  - name: label
    expression: variables.pod.?metadata.?labels[?'flexor.dev/live'].orValue('false')
  - name: annotations
    expression: variables.pod.?metadata.?annotations.orValue({})
  - name: candidates
    expression: >-
      variables.pod.?spec.?volumes.orValue([]).filter(volume,
        has(volume.secret) || has(volume.configMap) || has(volume.downwardAPI) || has(volume.projected) ||
        volume.?csi.?driver.orValue('') == 'projected.flexor.dev').map(volume, volume.name)
  - name: unknownListed
    expression: >-
      variables.annotations[?'flexor.dev/live-volumes'].orValue('').findAll(r'[^,\s]+').filter(name, !(name in variables.candidates))
  - name: unknownAnnotated
    expression: >-
      variables.annotations.filter(key, key.matches(r'^live\.flexor\.dev/.*\.') && !(key.split('/')[1].split('.')[0] in variables.candidates))
  validations:
  - expression: >-
      variables.label in ['true', 'True', 'TRUE', 'yes', 'Yes', 'YES', 'on', 'On', 'ON', '1', 'enabled'] ||
      variables.label.lowerAscii() in ['false', 'no', 'off', '0', 'disabled']
    messageExpression: >-
      'the label flexor.dev/live is "' + variables.label + '", which counts as "false": write "true" or "false"'
  - expression: variables.unknownListed == []
    messageExpression: >-
      'flexor.dev/live-volumes names ' + variables.unknownListed.join(', ') +
      ', but the pod has no Secret, ConfigMap, downwardAPI or projected volume of that name: correct the name'
  - expression: variables.unknownAnnotated == []
    messageExpression: >-
      variables.unknownAnnotated.join(', ') +
      ' names no Secret, ConfigMap, downwardAPI or projected volume of the pod: write live.flexor.dev/<volume>.<attribute>'
  - expression: >-
      object.kind in ['Pod', 'Namespace'] || !object.metadata.?labels[?'flexor.dev/live'].hasValue() ||
      variables.pod.?metadata.?labels[?'flexor.dev/live'].hasValue()
    messageExpression: >-
      'the label flexor.dev/live does nothing on a ' + object.kind + ': put it on the pod template'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: flexor-live-warnings
spec:
  policyName: flexor-live-warnings
  validationActions: [Warn]
