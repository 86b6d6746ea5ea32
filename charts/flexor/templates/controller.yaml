{{- /* manifests/controller.yaml gives the reasons, and a test keeps the two equal. */ -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: flexor-controller
  namespace: {{ .Release.Namespace | quote }}
  {{- include "flexor.metadata" (dict "root" . "name" "flexor-controller") | nindent 2 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels:
      app.kubernetes.io/name: flexor-controller
  template:
    metadata:
      {{- include "flexor.metadata" (dict "root" . "name" "flexor-controller" "labels" .Values.controller.podLabels "annotations" .Values.controller.podAnnotations "port" 9848) | nindent 6 }}
    spec:
      serviceAccountName: flexor-controller
      priorityClassName: {{ .Values.controller.priorityClassName | quote }}
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      tolerations:
      - {key: {{ .Values.controller.startupTaint | default "flexor.dev/not-ready" | quote }}, operator: Exists}
      {{- with .Values.controller.tolerations }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      {{- with .Values.controller.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.controller.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- else }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: flexor-controller
      {{- end }}
      {{- with .Values.controller.topologySpreadConstraints }}
      {{- $own := dict "labelSelector" (dict "matchLabels" (dict "app.kubernetes.io/name" "flexor-controller")) }}
      topologySpreadConstraints:
      {{- range . }}
      - {{ hasKey . "labelSelector" | ternary . (merge dict . $own) | toJson }}
      {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: controller
        image: {{ include "flexor.image" . }}
        imagePullPolicy: {{ .Values.image.pullPolicy }}
        args:
        - controller
        {{- include "flexor.flags" (dict "startup-taint" .Values.controller.startupTaint) }}
        {{- with .Values.controller.extraArgs }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        env:
        - name: POD_NAMESPACE
          valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
        {{- include "flexor.logEnv" .Values.log }}
        {{- with .Values.controller.extraEnv }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        ports:
        - {name: http, containerPort: 9848}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        {{- with .Values.controller.resources }}
        resources: {{- toYaml . | nindent 10 }}
        {{- end }}
        terminationMessagePolicy: FallbackToLogsOnError
        readinessProbe:
          httpGet: {port: http, path: /readyz}
          timeoutSeconds: 5
        livenessProbe:
          httpGet: {port: http, path: /healthz}
          periodSeconds: 20
          timeoutSeconds: 10
