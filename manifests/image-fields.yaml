# Lets an overlay's `images` rewrite the default worker images, which are variables of the operator.
images:
  - kind: Deployment
    path: spec/template/spec/containers/env/value
