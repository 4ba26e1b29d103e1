"""Running one request through the stages, and resuming it on another replica after a failure."""
