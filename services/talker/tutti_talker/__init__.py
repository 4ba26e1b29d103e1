"""The talker: text or hidden states in; speech codes out."""

import tutti_runtime  # noqa: F401 (it makes the released import paths of this package work)
