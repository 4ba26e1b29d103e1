"""One file or folder for each model family. Only entry points lead here: shared code imports none of them."""
