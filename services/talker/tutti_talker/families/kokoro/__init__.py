"""Kokoro's talker: its phonemizer, voices, text encoder and prosody predictor."""
