"""The weight cache: files of weights that are ready to use, mapped into memory."""
