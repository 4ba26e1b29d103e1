"""From sampled tokens to a reply: its text, its tool calls, and the frames for its talker."""
