"""What two or more stages of one model family share."""
