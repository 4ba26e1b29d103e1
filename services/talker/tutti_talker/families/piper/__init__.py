"""Piper's talker: its phonemizer, text encoder and prosody."""
