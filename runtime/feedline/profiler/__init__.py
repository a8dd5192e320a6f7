"""Traces for XProf and Perfetto, and dumps for TensorFlow's debugger. TensorFlow itself is not needed."""
