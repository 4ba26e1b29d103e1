"""Turning the files in a prompt into what a model reads."""

# Every model here hears at this many samples a second.
SAMPLE_RATE = 16000
