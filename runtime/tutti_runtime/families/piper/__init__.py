"""What Piper's talker and vocoder share."""
