# Refuses a FlexDriver whose content could change without an edit to it. commands, script and http are pinned as they are.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: flexor-pinned-sources
spec:
  matchConstraints:
    resourceRules:
    - {apiGroups: [flexor.dev], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [flexdrivers]}
  matchConditions:
  # A driver from before this policy must still be able to lose its finalizer.
  - name: spec-changes
    expression: oldObject == null || object.spec != oldObject.spec
  variables:
  - name: sources
    expression: "[dyn(object.spec.source)] + object.spec.?files.orValue([]).map(file, dyn(file.source))"
  validations:
  - expression: variables.sources.all(source, !has(source.image) || source.image.reference.contains('@sha256:'))
    message: end each image's reference in @sha256:<digest>
  - expression: variables.sources.all(source, !has(source.configMap) || has(source.configMap.sha256))
    message: give each configMap source a sha256
  - expression: "!has(object.spec.root) || object.spec.root.image.contains('@sha256:')"
    message: end root.image in @sha256:<digest>
  - expression: "!has(object.spec.source.preinstalled)"
    message: a preinstalled driver cannot be pinned
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: flexor-pinned-sources
spec:
  policyName: flexor-pinned-sources
  validationActions: [Deny]
