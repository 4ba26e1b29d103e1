"""The REST API, compatible with OpenAI's."""
