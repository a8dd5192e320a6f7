"""The servers: dispatcher and worker, and the local service that runs both."""
