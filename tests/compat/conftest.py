import os

# Otherwise TensorFlow and Google's libraries may look for a cloud's metadata server.
os.environ.update(NO_GCE_CHECK="true", GCE_METADATA_HOST="127.0.0.1:1", GCE_METADATA_IP="127.0.0.1:1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
