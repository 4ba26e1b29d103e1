"""Whose work runs first, and how fast the stage makes speech for its listeners."""
