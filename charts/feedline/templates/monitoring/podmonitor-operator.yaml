{{- if .Values.monitoring.podMonitor.enabled }}
{{- $metadata := include "feedline.monitoringMetadata" (list . .Values.monitoring.podMonitor.labels) | fromYaml }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- set $metadata "name" (include "feedline.name" .) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "feedline.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.monitoring.podMonitor.interval | quote }}
{{- end }}
