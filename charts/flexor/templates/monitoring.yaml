{{- /* The objects that the Prometheus Operator and Grafana's sidecar read. */}}
{{- $metrics := .Values.metrics }}
{{- $namespace := .Release.Namespace }}

{{- with $metrics.podMonitor }}
  {{- if .enabled }}
    {{- if not $metrics.expose }}
      {{- fail "metrics.podMonitor cannot reach the agents unless they listen on their nodes' addresses: set metrics.expose too" }}
    {{- end }}
    {{- $node := dict "action" "replace" "sourceLabels" (list "__meta_kubernetes_pod_node_name") "targetLabel" "node" }}
    {{- $endpoint := dict "port" "http" "relabelings" (list $node) }}
    {{- with .interval }}{{ $_ := set $endpoint "interval" . }}{{ end }}
    {{- $programs := dict "key" "app.kubernetes.io/name" "operator" "In" "values" (list "flexor-agent" "flexor-controller") }}
    {{- $spec := dict "selector" (dict "matchExpressions" (list $programs)) "podMetricsEndpoints" (list $endpoint) }}
    {{- $metadata := dict "name" "flexor" "namespace" $namespace "labels" .labels }}
    {{- include "flexor.object" (list $ (dict "apiVersion" "monitoring.coreos.com/v1" "kind" "PodMonitor" "metadata" $metadata "spec" $spec)) }}
  {{- end }}
{{- end }}

{{- with $metrics.prometheusRule }}
  {{- if .enabled }}
    {{- $spec := fromYaml ($.Files.Get "files/alerts.yaml") }}
    {{- $metadata := dict "name" "flexor" "namespace" $namespace "labels" .labels }}
    {{- include "flexor.object" (list $ (dict "apiVersion" "monitoring.coreos.com/v1" "kind" "PrometheusRule" "metadata" $metadata "spec" $spec)) }}
  {{- end }}
{{- end }}

{{- with $metrics.dashboard }}
  {{- if .enabled }}
    {{- $data := dict "flexor.json" ($.Files.Get "files/dashboard.json") }}
    {{- $metadata := dict "name" "flexor-dashboard" "namespace" $namespace "labels" .labels }}
    {{- include "flexor.object" (list $ (dict "apiVersion" "v1" "kind" "ConfigMap" "metadata" $metadata "data" $data)) }}
  {{- end }}
{{- end }}
