"""The process around a model: the gRPC host, health, metrics, deadlines and failures."""
