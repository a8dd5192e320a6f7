apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "feedline.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "feedline.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "feedline.name" . }}
  labels: {{- include "feedline.labels" . | nindent 4 }}
rules:
  {{- range $path, $_ := .Files.Glob "files/rules/*.yaml" }}
  {{- $.Files.Get $path | trim | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "feedline.name" . }}
  labels: {{- include "feedline.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "feedline.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "feedline.name" . }}
    namespace: {{ .Release.Namespace | quote }}
