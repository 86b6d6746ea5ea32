# Live volumes alone. The agent installs and runs no driver, whatever FlexDrivers there are.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- patch: |
    apiVersion: apps/v1
    kind: DaemonSet
    metadata: {name: flexor-agent, namespace: flexor-system}
    spec:
      template:
        spec:
          containers:
          - name: agent
            env:
            - {name: FLEXOR_SERVE, value: live}
- patch: |
    $patch: delete
    apiVersion: storage.k8s.io/v1
    kind: CSIDriver
    metadata: {name: flex.flexor.dev}
- patch: |
    $patch: delete
    apiVersion: storage.k8s.io/v1
    kind: CSIDriver
    metadata: {name: mount.flexor.dev}
- patch: |
    $patch: delete
    apiVersion: storage.k8s.io/v1
    kind: StorageClass
    metadata: {name: flexor}
- patch: |
    apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
    metadata: {name: flexor-agent, namespace: flexor-system}
    rules: []
- target: {group: rbac.authorization.k8s.io, name: flexor-provisioner}
  patch: |
    $patch: delete
    apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
    metadata: {name: flexor-provisioner}
