- apiGroups: [batch]
  resources: [jobs]
  verbs: [get, list, watch, create, patch, delete]
# To stop a gang's pods without deleting their logs, and to give the pods of several slices their ranks.
- apiGroups: [""]
  resources: [pods]
  verbs: [patch]
# For ttlSecondsAfterFinished.
- apiGroups: [feedline.dev]
  resources: [tpujobs]
  verbs: [delete]
