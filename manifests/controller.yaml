apiVersion: apps/v1
kind: Deployment
metadata:
  name: flexor-controller
  namespace: flexor-system
  labels:
    app.kubernetes.io/name: flexor-controller
spec:
  # One leads. The other is there for when the leader's node dies, which is just when volumes must move.
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: flexor-controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: flexor-controller
    spec:
      serviceAccountName: flexor-controller
      priorityClassName: system-cluster-critical
      enableServiceLinks: false
      tolerations:
      # It is what lifts this taint.
      - {key: flexor.dev/not-ready, operator: Exists}
      - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
      - {key: CriticalAddonsOnly, operator: Exists}
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: flexor-controller
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: controller
        image: flexor
        imagePullPolicy: IfNotPresent
        args: [controller]
        env:
        - name: POD_NAMESPACE
          valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
        ports:
        - {name: http, containerPort: 9848}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        resources:
          requests: {cpu: 10m, memory: 32Mi}
          limits: {memory: 512Mi}
        terminationMessagePolicy: FallbackToLogsOnError
        readinessProbe:
          httpGet: {port: http, path: /readyz}
          timeoutSeconds: 5
        livenessProbe:
          httpGet: {port: http, path: /healthz}
          periodSeconds: 20
          timeoutSeconds: 10
