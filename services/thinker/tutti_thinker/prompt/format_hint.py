"""Tells the model which JSON is wanted. A grammar alone gives the right keys, but not what they mean."""

import json

from tutti.v1.prompt_pb2 import TOOL_MODE_REQUIRED, Prompt

# A schema is told only if it has fewer characters than this share of the context's tokens.
_CHARACTERS_PER_CONTEXT_TOKEN = 0.75


def format_hint(prompt: Prompt, max_model_len: int) -> str:
    """The text to put after the last message. It is empty if the reply is not JSON."""
    output = prompt.output_format
    kind = output.WhichOneof("kind")
    if kind not in ("json_schema", "json_object") or prompt.tool_choice.mode == TOOL_MODE_REQUIRED:
        return ""
    hint = f"\n\n{output.description}" if output.description else ""
    schema = _on_one_line(output.json_schema.removeprefix("\ufeff"))
    if 0 < len(schema) <= _CHARACTERS_PER_CONTEXT_TOKEN * max_model_len:
        return f"{hint}\n\nAnswer in JSON that fits this schema: {schema}"
    return f"{hint}\n\nAnswer in JSON."


def _on_one_line(schema: str) -> str:
    try:
        return json.dumps(json.loads(schema), ensure_ascii=False).encode(errors="replace").decode()
    except (ValueError, RecursionError):
        return ""  # Compiling it reports the error.
