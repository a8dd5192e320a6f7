# Delete a trainer or a worker while this runs: the last line of the first host's log stays the same.
# The image is the Dockerfile's `demo` target.
apiVersion: feedline.dev/v1alpha1
kind: DataService
metadata:
  name: resume
spec:
  image: localhost/feedline-demo:dev
  pipelines:
    - {name: train, entrypoint: "pipelines:train"}
  workers: {replicas: 2, processes: 1}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: checkpoints
spec:
  accessModes: [ReadWriteMany] # ReadWriteOnce will do if the hosts share a node
  resources: {requests: {storage: 1Gi}}
---
apiVersion: feedline.dev/v1alpha1
kind: TPUJob
metadata:
  name: resume
spec:
  accelerator: v5e
  topology: 2x4 # two hosts
  rehearsal: true # on CPU nodes
  dataService: resume
  backoffSeconds: 1
  template:
    spec:
      # JAX catches SIGTERM, and this script makes no use of the notice.
      terminationGracePeriodSeconds: 1
      containers:
        - name: trainer
          image: localhost/feedline-demo:dev
          command: [python, resume.py, /checkpoints/digits.npz, --step-seconds, "0.1"]
          volumeMounts: [{name: checkpoints, mountPath: /checkpoints}]
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
