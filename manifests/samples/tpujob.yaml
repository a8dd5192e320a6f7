# JAX on a v5e slice of 16 chips, which is four hosts, reading from the DataService "photos".
apiVersion: feedline.dev/v1alpha1
kind: TPUJob
metadata:
  name: resnet
spec:
  accelerator: v5e
  topology: 4x4
  dataService: photos
  template:
    spec:
      containers:
        - name: trainer
          image: example.com/resnet:1.0
          command: [python, train.py]
