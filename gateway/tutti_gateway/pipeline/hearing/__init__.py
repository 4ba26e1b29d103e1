"""A turn that is still being spoken: its stream to the thinker, and its captions."""
