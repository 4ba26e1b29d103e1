"""Splitting a request's frames into chunks, and the state that passes from one chunk to the next."""
