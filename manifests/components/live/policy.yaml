# Renames each Secret, ConfigMap, downwardAPI and projected volume, and adds a live volume under its old name.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: flexor-live
spec:
  failurePolicy: Fail
  # For volumes that a webhook adds later.
  reinvocationPolicy: IfNeeded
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
      ? variables.annotations['flexor.dev/live-volumes'].replace(',', ' ').replace('\n', ' ').split(' ')
      : variables.names
  - name: alreadySources
    expression: >-
      object.spec.volumes.filter(volume, volume.?csi.?driver.orValue('') == 'projected.flexor.dev')
      .map(volume, volume.csi.?volumeAttributes[?'sourceVolume'].orValue(''))
  - name: chosen
    expression: >-
      object.spec.volumes.filter(volume,
        volume.name in variables.listed && !(volume.name in variables.alreadySources) &&
        !volume.name.startsWith('kube-api-access-') &&
        (has(volume.secret) || has(volume.configMap) || has(volume.downwardAPI) ||
         has(volume.projected) && volume.projected.?sources.orValue([]).all(source,
           has(source.secret) || has(source.configMap) || has(source.downwardAPI) ||
           has(source.serviceAccountToken) || has(source.clusterTrustBundle)))
      ).map(volume, volume.name)
  # For each volume, the first name that fits in 63 characters and is free.
  - name: sourceNames
    expression: >-
      variables.names.transformList(index, name,
        ([name + '-source'] + ['a', 'b', 'c', 'd'].map(letter, 'flexor-source-' + string(index) + letter))
        .filter(candidate, size(candidate) <= 63 && !(candidate in variables.names))[?0].orValue(''))
  - name: attributeKeys
    expression: variables.annotations.filter(key, key.startsWith('live.flexor.dev/') && key != 'live.flexor.dev/sourceVolume')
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
              volumeAttributes: (variables.attributeKeys + ['']).transformMapEntry(_, key, key == ''
                ? {'sourceVolume': string(variables.sourceNames[index])}
                : {key.split('/')[1]: string(variables.annotations[key])})
            }
          }})
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: flexor-live-pods
spec:
  policyName: flexor-live
  matchResources:
    objectSelector:
      matchLabels: {flexor.dev/live: "true"}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: flexor-live-namespaces
spec:
  policyName: flexor-live
  matchResources:
    namespaceSelector:
      matchLabels: {flexor.dev/live: "true"}
    objectSelector:
      matchExpressions:
      - {key: flexor.dev/live, operator: NotIn, values: ["true", "false"]}
