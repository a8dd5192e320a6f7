"""TensorFlow's messages in a package of our own, and those that our servers add to serve its readers."""
