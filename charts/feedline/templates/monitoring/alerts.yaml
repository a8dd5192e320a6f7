{{- if .Values.monitoring.alerts.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "feedline.monitoringMetadata" (list . .Values.monitoring.alerts.labels) | nindent 2 }}
{{- /* Read as a file, so that Helm leaves Prometheus's own templates alone. */}}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
