"""What the talkers that run on the shared engine have in common."""
