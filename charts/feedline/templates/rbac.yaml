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
  - apiGroups: [feedline.dev]
    resources: [dataservices, tpujobs]
    verbs: [get, list, watch]
  # The operator adds no finalizers, but blockOwnerDeletion on a child needs that permission.
  - apiGroups: [feedline.dev]
    resources: [dataservices/status, dataservices/finalizers, tpujobs/status, tpujobs/finalizers]
    verbs: [update]
  # Setting an owner reference needs the permission to delete.
  - apiGroups: [""]
    resources: [configmaps, services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list]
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
