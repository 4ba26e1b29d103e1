"""What MiniMind-O's stages share."""
