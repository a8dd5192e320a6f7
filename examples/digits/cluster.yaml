# The digits example on Kubernetes. The image is the Dockerfile's `demo` target.
apiVersion: feedline.dev/v1alpha1
kind: DataService
metadata:
  name: digits
spec:
  image: localhost/feedline-demo:dev
  pipelines:
    - {name: train, entrypoint: "pipelines:train"}
  workers: {replicas: 2, processes: 1}
---
apiVersion: feedline.dev/v1alpha1
kind: TPUJob
metadata:
  name: digits
spec:
  accelerator: v5e
  topology: 2x4 # two hosts
  rehearsal: true # on CPU nodes
  dataService: digits
  template:
    spec:
      containers:
        - name: trainer
          image: localhost/feedline-demo:dev
          # The model is tiny. Slower steps leave time to watch a worker go.
          command: [python, train.py, --step-seconds, "0.05"]
