# Headless, since each replica has metrics of its own.
apiVersion: v1
kind: Service
metadata: {{- include "feedline.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "feedline.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http, appProtocol: http}
