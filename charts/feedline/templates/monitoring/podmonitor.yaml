{{- if .Values.monitoring.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "feedline.monitoringMetadata" (list . .Values.monitoring.podMonitor.labels) | nindent 2 }}
spec:
  {{- with .Values.watchNamespaces }}
  namespaceSelector: {matchNames: {{ toJson . }}}
  {{- else }}
  namespaceSelector: {any: true}
  {{- end }}
  selector:
    matchExpressions:
      - {key: feedline.dev/data-service, operator: Exists}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.monitoring.podMonitor.interval | quote }}
      relabelings:
        # A sidecar may have a port named http too.
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_container_name]
          regex: dispatcher|worker
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_feedline_dev_data_service]
          targetLabel: data_service
{{- end }}
