# Both images are built from the repository's Dockerfile. Push them where your nodes can pull them.

# The operator (--target operator).
image: localhost/feedline-operator:dev
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The image of a DataService that names none (--target worker).
workerImage: localhost/feedline-worker:dev

resources:
  requests: {cpu: 50m, memory: 192Mi}
  limits: {memory: 512Mi}
