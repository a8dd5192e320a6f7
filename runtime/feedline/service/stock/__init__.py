"""Runs the servers of TensorFlow's own data service, and adds what they lack in a cluster."""
