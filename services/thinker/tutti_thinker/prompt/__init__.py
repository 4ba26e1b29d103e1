"""From a request's messages to the token ids and embeddings that the engine reads."""
