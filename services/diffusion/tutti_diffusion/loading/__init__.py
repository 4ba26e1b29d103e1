"""Fetching a pipeline's files, and placing its modules on a device."""
