"""The way to the API server. `client` alone imports `kubernetes`, and `watches` alone imports `kopf`."""
