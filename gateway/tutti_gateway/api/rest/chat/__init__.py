"""`/v1/chat/completions`, and the routes for raw text and tokens beside it."""
