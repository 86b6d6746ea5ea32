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

{{/* Takes the root context and an object. Writes the object with the common labels and annotations. Its own win. */}}
{{- define "flexor.object" }}
{{- $values := (first .).Values }}
{{- $object := last . }}
{{- range $field, $common := dict "labels" $values.commonLabels "annotations" $values.commonAnnotations }}
  {{- $all := merge dict (get $object.metadata $field | default dict) (default dict $common) }}
  {{- $_ := unset $object.metadata $field }}
  {{- with $all }}{{ $_ := set $object.metadata $field . }}{{ end }}
{{- end }}
---
{{ toYaml $object }}
{{- end }}

{{/* Takes a namespace and an object of the manifests. Puts the namespace into each field that names flexor-system. */}}
{{- define "flexor.setNamespace" }}
{{- $namespace := first . }}
{{- $object := last . }}
{{- range prepend ($object.subjects | default list) $object.metadata }}
  {{- if .namespace }}{{ $_ := set . "namespace" $namespace }}{{ end }}
{{- end }}
{{- range dig "spec" "matchConstraints" "namespaceSelector" "matchExpressions" list $object }}
  {{- if has "flexor-system" (.values | default list) }}
    {{- $_ := set . "values" (append (without .values "flexor-system") $namespace) }}
  {{- end }}
{{- end }}
{{- range dig "spec" "matchConditions" list $object }}
  {{- $_ := set . "expression" (replace "serviceaccount:flexor-system:" (printf "serviceaccount:%s:" $namespace) .expression) }}
{{- end }}
{{- end }}

{{/* The labels and annotations of a workload, or of its pods. */}}
{{- define "flexor.metadata" -}}
labels: {{- merge (dict "app.kubernetes.io/name" .name) (default dict .labels) (default dict .root.Values.commonLabels) | toYaml | nindent 2 }}
{{- $scrape := and .port .root.Values.metrics.expose | empty | ternary dict (dict "prometheus.io/scrape" "true" "prometheus.io/port" (int .port | toString)) }}
{{- with merge dict (default dict .annotations) $scrape (default dict .root.Values.commonAnnotations) }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
