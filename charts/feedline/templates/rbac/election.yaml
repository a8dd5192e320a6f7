apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "feedline.name" . }}-election
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "feedline.labels" . | nindent 4 }}
rules:
  # RBAC cannot limit `create` to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "feedline.name" . }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "feedline.name" . }}-election
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "feedline.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "feedline.name" . }}-election
subjects:
  - kind: ServiceAccount
    name: {{ include "feedline.name" . }}
    namespace: {{ .Release.Namespace | quote }}
