apiVersion: v1
kind: ServiceAccount
metadata: {{- include "feedline.metadata" . | nindent 2 }}
{{- /* A Role in each watched namespace, or else one ClusterRole. */}}
{{- $kind := empty .Values.watchNamespaces | ternary "ClusterRole" "Role" }}
{{- range $namespace := .Values.watchNamespaces | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ include "feedline.name" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "feedline.labels" $ | nindent 4 }}
rules:
  {{- range $path, $_ := $.Files.Glob "files/rules/*.yaml" }}
  {{- $.Files.Get $path | trim | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ include "feedline.name" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "feedline.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "feedline.name" $ }}
subjects:
  - kind: ServiceAccount
    name: {{ include "feedline.name" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
