"""What the text-to-speech talkers share: a voice for each language, and speech a phrase at a time."""
