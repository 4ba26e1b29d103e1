"""A session's sound: its formats, the user's turns, and how much of a reply has been played."""
