{{- if .Values.monitoring.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "feedline.monitoringMetadata" (list . .Values.monitoring.dashboard.labels) | nindent 2 }}
{{- /* Read as a file, so that Helm leaves Grafana's own templates alone. */}}
data:
  feedline.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
