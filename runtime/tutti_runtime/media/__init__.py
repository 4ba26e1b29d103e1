"""Reads users' audio and video files. More than one stage does this."""
