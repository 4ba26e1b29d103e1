"""Code2wav: speech codes in; samples out."""

import tutti_runtime  # noqa: F401 (it makes the released import paths of this package work)
