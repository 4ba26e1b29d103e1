"""Video files: `probe` reads the metadata, `plan` chooses frames, and `patches` decodes them."""
