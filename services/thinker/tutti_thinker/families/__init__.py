"""One file or folder for each model family."""
