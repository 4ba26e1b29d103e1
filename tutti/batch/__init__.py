"""Offline batch inference: answers a file of requests, and can resume a run that was killed."""
