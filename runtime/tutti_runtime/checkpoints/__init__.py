"""Reading weights from a checkpoint's files."""
