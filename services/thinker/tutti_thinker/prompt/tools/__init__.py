"""Tools in a prompt: which may be called, and how a model whose chat template knows none gets them."""
