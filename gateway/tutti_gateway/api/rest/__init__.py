"""The REST door, in the shape of OpenAI's API."""
