"""What the tiny checkpoints of several families share. Each family's own builder is families/NAME/tiny.py.

A tiny checkpoint has the published layout, and seeded weights that are large enough for outputs to vary.
`tutti doctor --check` runs them with no download, and the tests compare them with reference implementations.
"""
