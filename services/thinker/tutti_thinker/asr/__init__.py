"""Speech recognition (ASR) with Whisper, for a model that has no audio encoder."""
