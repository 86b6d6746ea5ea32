# FlexVolume drivers alone, with no live volumes.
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
            - {name: FLEXOR_SERVE, value: flex}
- patch: |
    $patch: delete
    apiVersion: storage.k8s.io/v1
    kind: CSIDriver
    metadata: {name: projected.flexor.dev}
