"""MiniMind-O's thinker and its encoders."""
