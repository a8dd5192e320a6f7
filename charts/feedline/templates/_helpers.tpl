{{- define "feedline.name" -}}
{{ .Release.Name | trunc 54 | trimSuffix "-" }}-operator
{{- end }}

{{- define "feedline.selector" -}}
app.kubernetes.io/name: feedline-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "feedline.labels" -}}
{{ include "feedline.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* Takes the root context and an object's extra labels, which --set may have made numbers or booleans. */}}
{{- define "feedline.monitoringMetadata" -}}
{{- $root := first . -}}
{{- $labels := include "feedline.labels" $root | fromYaml -}}
{{- range $name, $value := last . }}{{ $_ := set $labels $name (toString $value) }}{{ end -}}
name: {{ $root.Release.Name }}-data-services
namespace: {{ $root.Release.Namespace | quote }}
labels: {{- toYaml $labels | nindent 2 }}
{{- end }}
