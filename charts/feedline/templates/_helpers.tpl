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

{{/* The metadata of an object that is named after the operator and lives beside it. */}}
{{- define "feedline.metadata" -}}
name: {{ include "feedline.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "feedline.labels" . | nindent 2 }}
{{- end }}

{{/* What the operator's pods and that of `helm test` share. */}}
{{- define "feedline.podSettings" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
{{- range $field, $value := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "feedline.containerSettings" -}}
image: {{ .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy | quote }}
resources: {{- toYaml .Values.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
