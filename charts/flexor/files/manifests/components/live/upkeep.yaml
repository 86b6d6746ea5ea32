# Looks after pods that already have live volumes. It never converts a volume, and its own failure refuses nothing.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: flexor-live-upkeep
spec:
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}
    namespaceSelector:
      matchExpressions:
      - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, flexor-system]}
  matchConditions:
  - name: has-live-volumes
    expression: >-
      (oldObject == null ? object : oldObject).spec.?volumes.orValue([])
      .exists(volume, volume.?csi.?driver.orValue('') == 'projected.flexor.dev')
  variables:
  # A pod's volumes cannot change, so on an update the old ones are the true ones.
  - name: stored
    expression: >-
      (oldObject == null ? object : oldObject).spec.volumes.transformMapEntry(_, volume, {volume.name: volume})
  - name: live
    expression: >-
      (oldObject == null ? object : oldObject).spec.volumes
      .filter(volume, volume.?csi.?driver.orValue('') == 'projected.flexor.dev')
  # For each live volume that flexor-live made, the name that it gave to the original.
  - name: sourceOf
    expression: >-
      variables.live.transformMapEntry(_, volume, {volume.name: volume.csi.?volumeAttributes.?sourceVolume.orValue('')})
      .transformMap(name, source, source == name + '-source' || source.startsWith('flexor-source-'), source)
  - name: sent
    expression: >-
      object.spec.?volumes.orValue([]).transformMapEntry(_, volume, {volume.name: volume})
  # The volumes that were sent as the pod's manifest has them, before the conversion.
  - name: unconverted
    expression: >-
      variables.sourceOf.filter(name, name in variables.sent && variables.sourceOf[name] in variables.stored &&
        variables.stored[variables.sourceOf[name]].all(field, field == 'name' ||
          field in variables.sent[name] && variables.sent[name][field] == variables.stored[variables.sourceOf[name]][field]))
  - name: backupExcludes
    expression: object.metadata.?annotations[?'backup.velero.io/backup-volumes-excludes'].orValue('').findAll('[^,]+')
  - name: notExcluded
    expression: variables.live.map(volume, volume.name).filter(name, !(name in variables.backupExcludes))
  mutations:
  # A second `kubectl apply` of an unchanged manifest would undo the conversion, and the API server would refuse that.
  # Any other change to the volumes is left as it is, to be refused as usual.
  - patchType: JSONPatch
    jsonPatch:
      expression: >-
        oldObject != null && variables.unconverted != [] &&
        variables.sent.all(name, name in variables.unconverted ||
          name in variables.stored && variables.sent[name] == variables.stored[name]) &&
        variables.stored.all(name, name in variables.sent || variables.unconverted.exists(live, variables.sourceOf[live] == name))
        ? [JSONPatch{op: 'replace', path: '/spec/volumes', value: oldObject.spec.volumes}]
        : []
  # Velero's file backup skips Secret volumes by their type, so it must be told by name to skip the live ones.
  - patchType: JSONPatch
    jsonPatch:
      expression: >-
        variables.notExcluded == [] ? [] :
        (has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}]) +
        [JSONPatch{
          op: 'add',
          path: '/metadata/annotations/backup.velero.io~1backup-volumes-excludes',
          value: (variables.backupExcludes + variables.notExcluded).join(',')
        }]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: flexor-live-upkeep
spec:
  policyName: flexor-live-upkeep
