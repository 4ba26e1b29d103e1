"""The gateway: it serves OpenAI's API and runs each request on the stages. It never imports torch."""
