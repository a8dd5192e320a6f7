"""The Kubernetes operator for DataService and TPUJob."""
