# For clusters where the kubelet's kubeconfig is unusable. Every agent can then read every Secret, not only those
# of its own node's pods. It still mints no tokens, since that right would equal cluster-admin.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
- rbac.yaml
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
            - {name: FLEXOR_IDENTITY, value: service-account}
