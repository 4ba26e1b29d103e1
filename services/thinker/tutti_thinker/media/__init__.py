"""Decoding, preprocessing and encoding of the audio, pictures and video in a prompt."""

# Whisper and every audio encoder take this rate, in Hz.
SAMPLE_RATE = 16000
