{{- define "flexor.image" -}}
{{- $image := .Values.image }}
{{- $tag := kindIs "string" $image.tag | ternary $image.tag (int64 $image.tag | toString) }}
{{- /* The repository may be a whole reference, with a tag or a digest of its own. */}}
{{- $name := regexReplaceAll "@.*$" $image.repository "" }}
{{- $ownTag := regexFind ":[^:/]+$" $name | trimPrefix ":" }}
{{- $ownDigest := regexFind "@.*$" $image.repository | trimPrefix "@" }}
{{- if or (and $ownTag $tag (ne $ownTag $tag)) (and $ownDigest $image.digest (ne $ownDigest $image.digest)) }}
  {{- fail "image.repository has a tag or a digest, and image.tag or image.digest names another: remove one of them" }}
{{- end }}
{{- $digest := $ownDigest | default $image.digest }}
{{- printf "%s:%s%s" (trimSuffix (print ":" $ownTag) $name) ($ownTag | default $tag | default .Chart.AppVersion) (empty $digest | ternary "" (print "@" $digest)) | quote }}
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
