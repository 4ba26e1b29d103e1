"""The memory plan: how stages divide a card. It needs only configs, so it comes before any download."""
