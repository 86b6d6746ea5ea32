# Lets Prometheus scrape. The agent is on the host's network, so its metrics open on every address of each node.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- patch: |
    apiVersion: apps/v1
    kind: DaemonSet
    metadata: {name: flexor-agent, namespace: flexor-system}
    spec:
      template:
        metadata:
          annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9847"}
        spec:
          containers:
          - name: agent
            env:
            - {name: FLEXOR_HTTP_ADDRESS, value: "[::]:9847"}
            ports:
            - {name: http, containerPort: 9847}
- patch: |
    apiVersion: apps/v1
    kind: Deployment
    metadata: {name: flexor-controller, namespace: flexor-system}
    spec:
      template:
        metadata:
          annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9848"}
