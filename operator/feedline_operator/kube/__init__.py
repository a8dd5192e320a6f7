"""The way to the API server. `connection` alone imports `kubernetes`, and `watches` alone imports `kopf`."""
