- apiGroups: [batch]
  resources: [jobs]
  verbs: [get, list, watch, create, patch, delete]
# To stop a gang's pods without deleting their logs, and to give new pods their ranks and lift their gate.
- apiGroups: [""]
  resources: [pods]
  verbs: [patch]
# For ttlSecondsAfterFinished.
- apiGroups: [feedline.dev]
  resources: [tpujobs]
  verbs: [delete]
