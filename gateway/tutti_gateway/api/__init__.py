"""The three APIs that clients call: REST, Realtime and gRPC."""
