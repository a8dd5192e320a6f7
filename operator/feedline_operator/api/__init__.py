"""The custom resources. Their models are the one source of the CRDs and of the API reference."""
