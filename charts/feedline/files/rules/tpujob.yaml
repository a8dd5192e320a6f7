- apiGroups: [batch]
  resources: [jobs]
  verbs: [get, list, watch, create, patch, delete]
