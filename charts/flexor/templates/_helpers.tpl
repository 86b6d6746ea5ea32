{{- define "flexor.image" -}}
{{- $image := .Values.image }}
{{- $tag := kindIs "string" $image.tag | ternary $image.tag (int64 $image.tag | toString) }}
{{- printf "%s:%s%s" $image.repository ($tag | default .Chart.AppVersion) (empty $image.digest | ternary "" (print "@" $image.digest)) | quote }}
{{- end }}

{{/* A list item for each flag, by name, that has a value. Helm reads whole numbers as floats. */}}
{{- define "flexor.flags" -}}
{{- range $name, $value := . }}
{{- with $value }}
        - {{ printf "--%s=%v" $name (kindIs "float64" . | ternary (int64 .) .) | quote }}
{{- end }}
{{- end }}
{{- end }}

{{- define "flexor.logEnv" -}}
{{- if ne .level "info" }}
        - {name: FLEXOR_LOG_LEVEL, value: {{ .level }}}
{{- end }}
{{- if ne .format "text" }}
        - {name: FLEXOR_LOG_FORMAT, value: {{ .format }}}
{{- end }}
{{- end }}

{{/* The labels and annotations of a pod. */}}
{{- define "flexor.podMetadata" -}}
      labels: {{- merge (dict "app.kubernetes.io/name" .name) (default dict .values.podLabels) | toYaml | nindent 8 }}
      {{- $scrape := .isScraped | ternary (dict "prometheus.io/scrape" "true" "prometheus.io/port" (int .port | toString)) dict }}
      {{- with merge dict (default dict .values.podAnnotations) $scrape }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
