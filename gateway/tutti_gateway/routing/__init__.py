"""The stages' replicas: finding them, checking them, and choosing one for a request."""
