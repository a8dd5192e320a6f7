# TensorFlow on four v5e hosts. Each runs a server, and train.py runs once, in a pod with no chips.
apiVersion: feedline.dev/v1alpha1
kind: TPUJob
metadata:
  name: bert
spec:
  accelerator: v5litepod-16
  framework: tensorflow
  jobName: learner
  template:
    spec:
      containers:
        - name: trainer
          image: example.com/bert:1.0
          command: [python, train.py]
