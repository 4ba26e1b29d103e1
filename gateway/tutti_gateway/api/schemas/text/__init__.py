"""The requests for generated text: chat completions, completions and Responses, and what they share."""
