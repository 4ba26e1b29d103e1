"""Fetching the media of a request, and encoding the audio and pictures of a reply."""
