"""The REST API as an OpenAPI document. Tests hold it against what the routes really take and give."""
