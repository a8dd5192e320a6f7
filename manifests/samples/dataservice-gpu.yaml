# Workers that normalise their batches on a GPU each, in the operator's GPU image.
apiVersion: v1
kind: ConfigMap
metadata:
  name: normalised
data:
  pipelines.py: |
    import numpy as np

    import feedline as fl

    def normalise(images):  # a CuPy array
        return images.astype("float32") / 255

    def train():
        images = np.random.default_rng(0).integers(256, size=(4096, 32, 32, 3), dtype=np.uint8)
        return fl.source(images).shuffle().batch(256, tail="drop").to("cuda").map(normalise)
---
apiVersion: feedline.dev/v1alpha1
kind: DataService
metadata:
  name: normalised
spec:
  code: {configMapName: normalised}
  pipelines:
    - {name: train, entrypoint: "pipelines:train"}
  workers:
    replicas: 2
    gpus: 1
    template:
      spec:
        containers:
          - name: worker
            resources:
              limits: {cpu: "4", memory: 8Gi}
