# The cluster of `CLUSTER=kind hack/cluster`. With two workers, steps cross a real pod network.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
  - role: control-plane
    # The image that the kind of hack/tools was released with.
    image: &node kindest/node:v1.35.0@sha256:452d707d4862f52530247495d180205e029056831160e22870e37e3f6c1ac31f
    kubeadmConfigPatches:
      # Some distributions enable this plugin, and the operator's RBAC must satisfy it.
      - |
        kind: ClusterConfiguration
        apiServer:
          extraArgs:
            enable-admission-plugins: NodeRestriction,OwnerReferencesPermissionEnforcement
  - role: worker
    image: *node
  - role: worker
    image: *node
