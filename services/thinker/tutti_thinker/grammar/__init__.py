"""Constrained decoding with llguidance: from an output format and tools to a token mask for each step."""
