"""The step loop that denoises pictures in batches."""
