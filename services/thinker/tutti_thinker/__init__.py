"""The thinker: messages in; text and hidden states out."""

import tutti_runtime  # noqa: F401 (it makes the released import paths of this package work)
