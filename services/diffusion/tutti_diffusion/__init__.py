"""The diffusion stage: a prompt in; progress and pictures out."""

import tutti_runtime  # noqa: F401 (it makes the released import paths of this package work)
