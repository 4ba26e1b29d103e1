"""One request's way through the stages, and resuming it on another replica."""
