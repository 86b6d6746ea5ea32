apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: flexor-agent
  namespace: flexor-system
  labels:
    app.kubernetes.io/name: flexor-agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: flexor-agent
  updateStrategy:
    type: RollingUpdate
    # The kubelet refuses a second instance of a CSI driver.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: flexor-agent
    spec:
      serviceAccountName: flexor-agent
      priorityClassName: system-node-critical
      # The agent enters the namespaces of the host's PID 1, so it needs no hostPath volume.
      hostPID: true
      hostNetwork: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      tolerations:
      - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - {key: type, operator: NotIn, values: [virtual-kubelet]}
              - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
      containers:
      - name: agent
        image: flexor
        imagePullPolicy: IfNotPresent
        args: [agent]
        env:
        - name: NODE_NAME
          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
        - name: POD_NAMESPACE
          valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
        # With no limit, this is all that the node has for pods.
        - name: FLEXOR_MEMORY_LIMIT
          valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: "1"}}
        securityContext:
          privileged: true
          runAsUser: 0
          readOnlyRootFilesystem: true
        # Live volumes' files are charged to the agent, which keeps them within half of any limit that you set.
        resources:
          requests: {cpu: 10m, memory: 32Mi}
        terminationMessagePolicy: FallbackToLogsOnError
        startupProbe:
          httpGet: {host: 127.0.0.1, port: 9847, path: /readyz}
          periodSeconds: 1
          failureThreshold: 600
        readinessProbe:
          httpGet: {host: 127.0.0.1, port: 9847, path: /readyz}
          timeoutSeconds: 5
        livenessProbe:
          httpGet: {host: 127.0.0.1, port: 9847, path: /healthz}
          periodSeconds: 20
          timeoutSeconds: 10
