"""MiniMind-O's talker and its voice cloning."""
