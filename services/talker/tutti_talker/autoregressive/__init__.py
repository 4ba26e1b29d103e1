"""The base classes of the autoregressive talkers, which run on the shared engine."""
