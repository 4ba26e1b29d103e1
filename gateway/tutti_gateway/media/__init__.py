"""Fetching the media of a request, and encoding the sound and pictures of a reply."""
