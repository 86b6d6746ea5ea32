{{- /* manifests/agent.yaml gives the reasons, and a test keeps the two equal. */ -}}
{{- $port := int .Values.agent.port -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: flexor-agent
  namespace: {{ .Release.Namespace | quote }}
  {{- include "flexor.metadata" (dict "root" . "name" "flexor-agent") | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: flexor-agent
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    metadata:
      {{- include "flexor.metadata" (dict "root" . "name" "flexor-agent" "labels" .Values.agent.podLabels "annotations" .Values.agent.podAnnotations "port" .Values.agent.port) | nindent 6 }}
    spec:
      serviceAccountName: flexor-agent
      priorityClassName: {{ .Values.agent.priorityClassName | quote }}
      hostPID: true
      hostNetwork: true
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      terminationGracePeriodSeconds: 10
      {{- with .Values.agent.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.agent.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.agent.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- else }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - {key: type, operator: NotIn, values: [virtual-kubelet]}
              - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
      {{- end }}
      containers:
      - name: agent
        image: {{ include "flexor.image" . }}
        imagePullPolicy: {{ .Values.image.pullPolicy }}
        args:
        - agent
        {{- include "flexor.flags" (dict
              "kubelet-root" .Values.kubelet.root
              "kubelet-plugin-dir" .Values.kubelet.pluginDir
              "kubelet-kubeconfig" .Values.kubelet.kubeconfig
              "state-dir" .Values.stateDir
              "live-volume-size" .Values.live.volumeSize
              "live-memory" .Values.live.memory
            ) }}
        {{- with .Values.agent.extraArgs }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        env:
        - name: NODE_NAME
          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
        - name: POD_NAMESPACE
          valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
        - name: FLEXOR_MEMORY_LIMIT
          valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: "1"}}
        {{- if ne .Values.identity "node" }}
        - {name: FLEXOR_IDENTITY, value: {{ .Values.identity }}}
        {{- end }}
        {{- if ne .Values.serve "all" }}
        - {name: FLEXOR_SERVE, value: {{ .Values.serve }}}
        {{- end }}
        {{- include "flexor.logEnv" .Values.log }}
        {{- with .Values.agent.extraEnv }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- if .Values.metrics.expose }}
        - {name: FLEXOR_HTTP_ADDRESS, value: "[::]:{{ $port }}"}
        ports:
        - {name: http, containerPort: {{ $port }} }
        {{- else if ne $port 9847 }}
        - {name: FLEXOR_HTTP_ADDRESS, value: "127.0.0.1:{{ $port }}"}
        {{- end }}
        securityContext:
          privileged: true
          runAsUser: 0
          readOnlyRootFilesystem: true
        {{- with .Values.agent.resources }}
        resources: {{- toYaml . | nindent 10 }}
        {{- end }}
        terminationMessagePolicy: FallbackToLogsOnError
        startupProbe:
          httpGet: {host: 127.0.0.1, port: {{ $port }}, path: /readyz}
          periodSeconds: 1
          failureThreshold: 600
        readinessProbe:
          httpGet: {host: 127.0.0.1, port: {{ $port }}, path: /readyz}
          timeoutSeconds: 5
        livenessProbe:
          httpGet: {host: 127.0.0.1, port: {{ $port }}, path: /healthz}
          periodSeconds: 20
          timeoutSeconds: 10
