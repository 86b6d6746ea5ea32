{{- define "flexor.image" -}}
{{- $image := .Values.image }}
{{- printf "%s:%s%s" $image.repository ($image.tag | default .Chart.AppVersion) (empty $image.digest | ternary "" (print "@" $image.digest)) | quote }}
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
