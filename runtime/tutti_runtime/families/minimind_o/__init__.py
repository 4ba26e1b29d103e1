"""MiniMind-O's spec, its tiny checkpoint, and the code that its stages share."""
