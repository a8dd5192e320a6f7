# Lets an overlay's `images` rewrite the default worker image, which is a variable of the operator.
images:
  - kind: Deployment
    path: spec/template/spec/containers/env/value
