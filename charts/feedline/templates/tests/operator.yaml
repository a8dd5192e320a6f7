apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels:
    app.kubernetes.io/name: feedline-test
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "feedline.podSettings" . | nindent 2 }}
  containers:
    - name: check
      {{- include "feedline.containerSettings" . | nindent 6 }}
      command: [python, -c, {{ .Files.Get "files/check.py" | quote }}]
      args: [{{ include "feedline.name" . }}.{{ .Release.Namespace }}.svc]
