"""One file or folder for each kind of pipeline. Only entry points lead here: shared code imports none."""
