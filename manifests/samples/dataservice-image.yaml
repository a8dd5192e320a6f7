# A DataService with its own image, its data on a volume, and eight cores for each worker.
apiVersion: feedline.dev/v1alpha1
kind: DataService
metadata:
  name: photos
spec:
  image: example.com/photos:1.0
  pipelines:
    - {name: train, entrypoint: "pipelines:train", args: {root: /data/train}}
    - {name: eval, entrypoint: "pipelines:evaluate", args: {root: /data/eval}}
  workers:
    replicas: 4
    template:
      spec:
        containers:
          - name: worker
            resources:
              limits: {cpu: "8", memory: 16Gi}
            volumeMounts:
              - {name: photos, mountPath: /data, readOnly: true}
        volumes:
          - name: photos
            persistentVolumeClaim: {claimName: photos}
