# The cluster of `CLUSTER=kind hack/cluster`. With two workers, steps cross a real pod network.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
  - role: control-plane
    kubeadmConfigPatches:
      # Some distributions enable this plugin, and the operator's RBAC must satisfy it.
      - |
        kind: ClusterConfiguration
        apiServer:
          extraArgs:
            enable-admission-plugins: NodeRestriction,OwnerReferencesPermissionEnforcement
  - role: worker
  - role: worker
