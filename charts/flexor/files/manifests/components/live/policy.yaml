# Renames each Secret, ConfigMap, downwardAPI or projected volume that `chosen` selects, and adds a live volume under its old name.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: flexor-live
spec:
  failurePolicy: Fail
  # For volumes that a webhook adds later.
  reinvocationPolicy: IfNeeded
  # The bindings name Flexor's CSIDriver. Once that is uninstalled, they do nothing, so new pods still start.
  paramKind: {apiVersion: storage.k8s.io/v1, kind: CSIDriver}
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    namespaceSelector:
      matchExpressions:
      - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, flexor-system]}
  matchConditions:
  - name: has-volumes
    expression: has(object.spec.volumes)
  - name: not-a-mirror-pod
    expression: "!object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()"
  - name: not-for-windows
    expression: >-
      object.spec.?os.?name.orValue('') != 'windows' &&
      object.spec.?nodeSelector[?'kubernetes.io/os'].orValue('') != 'windows'
  variables:
  - name: annotations
    expression: object.metadata.?annotations.orValue({})
  - name: names
    expression: object.spec.volumes.map(volume, volume.name)
  - name: listed
    expression: >-
      'flexor.dev/live-volumes' in variables.annotations
      ? variables.annotations['flexor.dev/live-volumes'].findAll(r'[^,\s]+')
      : variables.names
  - name: alreadySources
    expression: >-
      object.spec.volumes.filter(volume, volume.?csi.?driver.orValue('') == 'projected.flexor.dev')
      .map(volume, volume.csi.?volumeAttributes[?'sourceVolume'].orValue(''))
  # The API server gives an empty list of sources as null, not as an absent field.
  - name: chosen
    expression: >-
      object.spec.volumes.filter(volume,
        volume.name in variables.listed && !(volume.name in variables.alreadySources) &&
        !volume.name.startsWith('kube-api-access-') &&
        (has(volume.secret) || has(volume.configMap) || has(volume.downwardAPI) ||
         has(volume.projected) && has(volume.projected.sources) && dyn(volume.projected.sources) != null &&
         size(volume.projected.sources) > 0 && volume.projected.sources.all(source,
           has(source.secret) || has(source.configMap) || has(source.downwardAPI) ||
           has(source.serviceAccountToken) || has(source.clusterTrustBundle)))
      ).map(volume, volume.name)
  # For each volume, the first name that fits in 63 characters and is free.
  - name: sourceNames
    expression: >-
      variables.names.transformList(index, name,
        ([name + '-source'] + ['a', 'b', 'c', 'd'].map(letter, 'flexor-source-' + string(index) + letter))
        .filter(candidate, size(candidate) <= 63 && !(candidate in variables.names))[?0].orValue(''))
  # The annotations live.flexor.dev/<attribute> and live.flexor.dev/<volume>.<attribute>, without that prefix.
  - name: attributes
    expression: >-
      variables.annotations.transformMapEntry(key, value,
        key.matches(r'^live\.flexor\.dev/') && !key.matches('[./]sourceVolume$'), {key.split('/')[1]: string(value)})
  - name: backupExcludes
    expression: variables.annotations[?'backup.velero.io/backup-volumes-excludes'].orValue('').findAll('[^,]+')
  # Velero's file backup skips Secret volumes by their type, so it must be told by name to skip the live ones.
  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: >-
        variables.names.transformList(index, name, name in variables.chosen,
          JSONPatch{op: 'replace', path: '/spec/volumes/' + string(index) + '/name', value: variables.sourceNames[index]})
        +
        variables.names.transformList(index, name, name in variables.chosen,
          JSONPatch{op: 'add', path: '/spec/volumes/-', value: Object.spec.volumes{
            name: name,
            csi: Object.spec.volumes.csi{
              driver: 'projected.flexor.dev',
              readOnly: true,
              volumeAttributes: (variables.attributes.filter(key, variables.attributes[key] != '' &&
                (key.contains('.') ? key.startsWith(name + '.') : !((name + '.' + key) in variables.attributes))
              ) + ['']).transformMapEntry(_, key, key == ''
                ? {'sourceVolume': string(variables.sourceNames[index])}
                : {key.split('.', 2)[key.contains('.') ? 1 : 0]: string(variables.attributes[key])})
            }
          }})
        +
        (variables.chosen == [] || has(object.metadata.annotations) ? []
          : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}])
        +
        (variables.chosen == [] ? [] : [JSONPatch{
          op: 'add',
          path: '/metadata/annotations/backup.velero.io~1backup-volumes-excludes',
          value: (variables.backupExcludes + variables.chosen.filter(name, !(name in variables.backupExcludes))).join(',')
        }])
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: flexor-live-pods
spec:
  policyName: flexor-live
  paramRef: {name: projected.flexor.dev, parameterNotFoundAction: Allow}
  matchResources:
    objectSelector:
      matchExpressions:
      - {key: flexor.dev/live, operator: In, values: ["true", "True", "TRUE", "yes", "Yes", "YES", "on", "On", "ON", "1", "enabled"]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: flexor-live-namespaces
spec:
  policyName: flexor-live
  paramRef: {name: projected.flexor.dev, parameterNotFoundAction: Allow}
  matchResources:
    namespaceSelector:
      matchExpressions:
      - {key: flexor.dev/live, operator: In, values: ["true", "True", "TRUE", "yes", "Yes", "YES", "on", "On", "ON", "1", "enabled"]}
    # A pod that has the label decides for itself.
    objectSelector:
      matchExpressions:
      - {key: flexor.dev/live, operator: DoesNotExist}
