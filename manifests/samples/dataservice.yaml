# A first DataService. Its code is in a ConfigMap, so it needs no image of its own.
apiVersion: v1
kind: ConfigMap
metadata:
  name: squares
data:
  pipelines.py: |
    import feedline as fl

    class Squares:
        def __len__(self):
            return 10_000

        def __getitem__(self, index):
            return {"x": index, "y": index**2}

    def train():
        return fl.source(Squares()).shuffle().batch(64, tail="drop")
---
apiVersion: feedline.dev/v1alpha1
kind: DataService
metadata:
  name: squares
spec:
  code: {configMapName: squares}
  pipelines:
    - {name: train, entrypoint: "pipelines:train"}
  workers: {replicas: 2}
