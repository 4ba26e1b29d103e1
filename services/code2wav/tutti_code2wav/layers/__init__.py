"""The layers that several vocoders are built from."""
