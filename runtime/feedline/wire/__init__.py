"""What crosses a socket: gRPC for control, and frames for steps."""
