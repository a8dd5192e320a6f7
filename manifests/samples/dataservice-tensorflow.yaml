# TensorFlow's own data service. Trainers send their pipelines with distribute(), to grpc://stock:5050.
apiVersion: feedline.dev/v1alpha1
kind: DataService
metadata:
  name: stock
spec:
  engine: tensorflow
  dispatcher:
    storage: {size: 1Gi}
  workers:
    replicas: 4
    template:
      spec:
        containers:
          - name: worker
            resources:
              limits: {cpu: "8", memory: 16Gi}
  networkPolicy: {}
