{{- /* The ready-made drivers, as in manifests/drivers, and the classes that the values ask for. */}}
{{- $wanted := dict }}
{{- range $name, $values := .Values.drivers }}
  {{- if $values.enabled }}{{ $_ := set $wanted (print "flexor-" $name) $values }}{{ end }}
{{- end }}
{{- if and (eq .Values.serve "live") (or $wanted .Values.storageClasses) }}
  {{- fail "serve: live runs no driver: remove drivers and storageClasses, or set serve to all" }}
{{- end }}

{{- if $wanted }}
  {{- $scripts := dict }}
  {{- range $path, $_ := .Files.Glob "files/manifests/drivers/*.sh" }}
    {{- $_ := set $scripts (base $path) ($.Files.Get $path) }}
  {{- end }}
  {{- $metadata := dict "name" "flexor-driver-scripts" "namespace" .Release.Namespace "annotations" (dict "kustomize.toolkit.fluxcd.io/substitute" "disabled" "helm.sh/resource-policy" "keep") }}
  {{- include "flexor.object" (list . (dict "apiVersion" "v1" "kind" "ConfigMap" "metadata" $metadata "data" $scripts)) }}
{{- end }}

{{- range splitList "\n---\n" (.Files.Get "files/manifests/drivers/drivers.yaml") }}
  {{- $driver := fromYaml . }}
  {{- with get $wanted $driver.metadata.name }}
    {{- with ($.Values.driverTools).image }}{{ $_ := set $driver.spec "root" (dict "image" .) }}{{ end }}
    {{- with and $driver.spec.root ($.Values.driverTools).pullSecret }}{{ $_ := set $driver.spec.root "pullSecret" . }}{{ end }}
    {{- /* A field is replaced whole, so that inlineVolumes: {namespaceSelector: ...} cannot keep the default's options. */}}
    {{- range $field, $value := .spec }}
      {{- $_ := set $driver.spec $field $value }}
    {{- end }}
    {{- /* A rollback or an uninstall must not take a driver away from its volumes. */}}
    {{- $_ := set $driver.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
    {{- /*
    Helm cannot create a FlexDriver in the same step as its CRD, so a first install does that in a hook. The
    object has the release's marks, and the next upgrade takes it over like any other.
    */}}
    {{- if and $.Release.IsInstall (not ($.Capabilities.APIVersions.Has "flexor.dev/v1alpha1/FlexDriver")) }}
      {{- $_ := set $driver.metadata "labels" (dict "app.kubernetes.io/managed-by" $.Release.Service) }}
      {{- $_ := merge $driver.metadata.annotations (dict "helm.sh/hook" "post-install" "helm.sh/hook-delete-policy" "hook-failed" "meta.helm.sh/release-name" $.Release.Name "meta.helm.sh/release-namespace" $.Release.Namespace) }}
    {{- end }}
    {{- include "flexor.object" (list $ $driver) }}
  {{- end }}
{{- end }}

{{- range $name, $values := .Values.storageClasses }}
  {{- $parameters := dict "flexor.dev/driver" $values.driver }}
  {{- range $key, $value := $values.parameters }}
    {{- $_ := set $parameters $key (kindIs "float64" $value | ternary (toJson $value) (toString $value)) }}
  {{- end }}
  {{- $metadata := dict "name" $name }}
  {{- if $values.default }}{{ $_ := set $metadata "annotations" (dict "storageclass.kubernetes.io/is-default-class" "true") }}{{ end }}
  {{- $class := dict "apiVersion" "storage.k8s.io/v1" "kind" "StorageClass" "metadata" $metadata "provisioner" "flex.flexor.dev" "parameters" $parameters "volumeBindingMode" "WaitForFirstConsumer" "allowVolumeExpansion" true }}
  {{- range $field, $value := omit $values "driver" "parameters" "default" }}
    {{- $_ := set $class $field $value }}
  {{- end }}
  {{- include "flexor.object" (list $ $class) }}
{{- end }}

{{- if (.Values.snapshotClasses).enabled }}
  {{- $parameters := dict }}
  {{- range $key, $value := .Values.snapshotClasses.parameters }}
    {{- $_ := set $parameters $key (kindIs "float64" $value | ternary (toJson $value) (toString $value)) }}
  {{- end }}
  {{- range list "flex.flexor.dev" "mount.flexor.dev" }}
    {{- $metadata := dict "name" . "annotations" (dict "snapshot.storage.kubernetes.io/is-default-class" "true") }}
    {{- $policy := $.Values.snapshotClasses.deletionPolicy | default "Delete" }}
    {{- include "flexor.object" (list $ (dict "apiVersion" "snapshot.storage.k8s.io/v1" "kind" "VolumeSnapshotClass" "metadata" $metadata "driver" . "deletionPolicy" $policy "parameters" $parameters)) }}
  {{- end }}
{{- end }}
