# A DataService that follows its trainers' demand, and is closed to everybody else.
apiVersion: feedline.dev/v1alpha1
kind: DataService
metadata:
  name: photos
spec:
  image: example.com/photos:1.0
  pipelines:
    - {name: train, entrypoint: "pipelines:train"}
  workers:
    autoscaling: {minReplicas: 0, maxReplicas: 64}
    template:
      spec:
        containers:
          - name: worker
            resources:
              limits: {cpu: "8", memory: 16Gi}
  tls: {secretName: photos-tls}
  networkPolicy:
    readers:
      - podSelector:
          matchLabels: {app.kubernetes.io/component: trainer}
    monitors:
      - namespaceSelector:
          matchLabels: {kubernetes.io/metadata.name: monitoring}
