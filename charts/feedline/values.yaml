# The images are built from the repository's Dockerfile. Push them where your nodes can pull them.

# The operator (--target operator).
image: localhost/feedline-operator:dev
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The image of a DataService that names none (--target worker).
workerImage: localhost/feedline-worker:dev
# The image of its workers, if they have GPUs (--target worker-gpu).
gpuWorkerImage: localhost/feedline-worker-gpu:dev
# The image of one whose engine is tensorflow (--target tensorflow).
tensorflowImage: localhost/feedline-tensorflow:dev

podAnnotations: {}

resources:
  requests: {cpu: 50m, memory: 192Mi}
  limits: {memory: 512Mi}

# Each of these needs other software: see docs/monitoring.md. `labels` are for its selectors.
monitoring:
  # Scrapes every DataService. Needs the Prometheus Operator.
  podMonitor:
    enabled: false
    interval: 15s
    labels: {}
  # A PrometheusRule. Needs the Prometheus Operator.
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap. Needs Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
