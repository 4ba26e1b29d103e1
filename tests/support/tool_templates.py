"""Chat templates that write tool calls as Qwen3's and Llama 3's do, on a tokenizer of single bytes."""

import json

from tokenizers import pre_tokenizers
from transformers import AutoTokenizer

from tutti.hub import ModelFiles
from tutti_thinker.prompt.tokenizer import load_tokenizer

SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")


def _template(call, ending=""):
    return (
        "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}{{ m.tool_call_id }}\n{{ m.content }}"
        "{% for c in m.tool_calls %}" + call + "{% endfor %}<|im_end|>\n{% endfor %}"
        "<|im_start|>assistant{{ '\\n' }}" + ending
    )


def _call(key):
    return '{"name": "{{ c.function.name }}", "' + key + '": {{ c.function.arguments | tojson }}}'


QWEN = _template(
    f"<tool_call>\n{_call('arguments')}\n</tool_call>",
    "{% if enable_thinking is false %}<think>\n\n</think>{{ '\\n\\n' }}{% endif %}",
)
LLAMA_3 = _template(_call("parameters"))
PLAIN = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


def save_tokenizer(folder, template, words=(), tags=TAGS):
    """Writes the files as Qwen3-Omni publishes them. Returns our tokenizer and transformers'."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    added = [*SPECIAL, *tags, *words]
    config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "eos_token": "<|im_end|>",
        "added_tokens_decoder": {
            len(letters) + n: {"content": token, "special": token in SPECIAL, "normalized": False}
            for n, token in enumerate(added)
        },
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (folder / "vocab.json").write_text(json.dumps({letter: n for n, letter in enumerate(letters)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    reference = AutoTokenizer.from_pretrained(folder, chat_template=template)
    return load_tokenizer(ModelFiles(str(folder))), reference
