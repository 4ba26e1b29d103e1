"""Whisper itself: its features, its network and its tokenizer."""
