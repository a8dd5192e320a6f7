"""A loader as TensorFlow sees it: as a tf.data dataset, or relayed by a worker to TensorFlow's own reader."""
