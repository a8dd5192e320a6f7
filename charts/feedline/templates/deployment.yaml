apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "feedline.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "feedline.labels" . | nindent 4 }}
spec:
  # The operator elects no leader, so two must not run at once.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "feedline.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "feedline.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "feedline.name" . }}
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          image: {{ required "image must name the operator's image" .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy | quote }}
          args: [--host=0.0.0.0, --http-port=8080]
          env:
            - name: FEEDLINE_WORKER_IMAGE
              value: {{ required "workerImage must name the workers' default image" .Values.workerImage | quote }}
            - name: FEEDLINE_GPU_WORKER_IMAGE
              value: {{ required "gpuWorkerImage must name the GPU workers' default image" .Values.gpuWorkerImage | quote }}
            - name: FEEDLINE_TENSORFLOW_IMAGE
              value: {{ .Values.tensorflowImage | quote }}
            - name: FEEDLINE_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - name: http
              containerPort: 8080
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
