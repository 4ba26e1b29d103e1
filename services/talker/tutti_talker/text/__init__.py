"""Text normalization for TTS: from a reply's markdown to phrases that can be spoken."""
