{{- /*
What needs no template comes from the kustomize manifests themselves, to which files/ has links.
The CRDs are here, not in crds/, so that an upgrade changes them. Their annotation keeps them at an uninstall.
*/}}
{{- $files := list "crds/flexanswers" "crds/flexdrivers" "crds/flexnodes" "crds/flexqueries" "crds/flextasks" "crds/flexuses" "manifests/quota" "manifests/storage" "manifests/agent-rbac" "manifests/agent-confinement" "manifests/controller-rbac" "manifests/view-rbac" }}
{{- $budget := .Values.controller.podDisruptionBudget | default dict }}
{{- if $budget.enabled }}
  {{- $files = append $files "manifests/disruption-budget" }}
{{- end }}
{{- if ne .Values.serve "live" }}
  {{- $files = append $files "manifests/provisioner-rbac" }}
{{- end }}
{{- if eq .Values.identity "service-account" }}
  {{- $files = append $files "manifests/components/service-account-identity/rbac" }}
{{- end }}
{{- if .Values.live.policy }}
  {{- if eq .Values.serve "flex" }}
    {{- fail "live.policy would give pods volumes that no agent serves: turn it off, or set serve to all" }}
  {{- end }}
  {{- range list "policy" "upkeep" "warnings" }}
    {{- $files = append $files (print "manifests/components/live/" .) }}
  {{- end }}
{{- end }}

{{- $group := "admissionregistration.k8s.io" }}
{{- $versions := .Capabilities.APIVersions }}
{{- $isBeta := and ($versions.Has (print $group "/v1beta1/MutatingAdmissionPolicy")) (not ($versions.Has (print $group "/v1/MutatingAdmissionPolicy"))) }}
{{- $policyVersion := .Values.live.policyVersion | default (ternary "v1beta1" "v1" $isBeta) }}
{{- $unserved := dict "all" list "flex" (list "CSIDriver/projected.flexor.dev") "live" (list "CSIDriver/flex.flexor.dev" "CSIDriver/mount.flexor.dev" "StorageClass/flexor") }}

{{- range $file := $files }}
  {{- $path := printf "files/%s.yaml" $file }}
  {{- $text := $.Files.Get $path | required (printf "%s is missing from the chart" $path) }}
  {{- range $document := splitList "\n---\n" $text }}
    {{- $object := fromYaml $document }}
    {{- include "flexor.setNamespace" (list $.Release.Namespace $object) }}
    {{- $id := printf "%s/%s" $object.kind $object.metadata.name }}
    {{- if hasPrefix "MutatingAdmissionPolicy" $object.kind }}
      {{- $_ := set $object "apiVersion" (printf "%s/%s" $group $policyVersion) }}
    {{- else if eq $object.kind "PodDisruptionBudget" }}
      {{- $_ := set $object.spec "maxUnavailable" ($budget.maxUnavailable | default 1) }}
    {{- else if and (eq $id "Role/flexor-agent") (eq $.Values.serve "live") }}
      {{- $_ := set $object "rules" list }}
    {{- end }}
    {{- if not (has $id (get $unserved $.Values.serve)) }}
      {{- include "flexor.object" (list $ $object) }}
    {{- end }}
  {{- end }}
{{- end }}
