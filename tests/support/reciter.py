"""A tiny model that always recites the same tokens, such as a thought and a tool call."""

import itertools

import torch

from tests.support.tiny import save_tiny
from tests.support.tool_templates import QWEN, save_tokenizer


def save_reciter(folder, chain):
    """A token of `chain` decides the next, so none may come twice. The first is the prompt's last.

    Its layers add nothing, and its head maps each token's one-hot embedding to the next token.
    """
    words = [word for word in chain[1:] if not word.startswith("<")]
    _, tokenizer = save_tokenizer(folder, QWEN, words)
    sizes = {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 1024,
        "hidden_size": max(len(chain), 40),
    }
    model = save_tiny(folder, "qwen3", **sizes, head_dim=8, tie_word_embeddings=False)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        for place, (token, following) in enumerate(itertools.pairwise(map(tokenizer.encode, chain))):
            model.model.embed_tokens.weight[token, place] = 1
            model.lm_head.weight[following, place] = 10
    model.save_pretrained(folder)
