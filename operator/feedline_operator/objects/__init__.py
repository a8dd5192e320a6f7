"""Pure functions over Kubernetes objects, shared by both reconcilers. No I/O and no clock."""
