"""A session's sound: its formats, voice activity, the user's clips, and the playback of replies."""
