"""OpenAI's API as pydantic models, which validate REST and Realtime requests and generate /openapi.json."""
