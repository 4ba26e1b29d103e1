"""Dense MiniMind-O as one would first write it: ordinary modules, a KV cache, and one request at a time.

Every step runs the whole thinker and then the talker, as the authors' loop does. The modules have the
checkpoint's names.
"""

import json
import math

import torch
import torch.nn.functional as F
from torch import nn

CODEBOOKS, AUDIO_IDS, PAD = 8, 2112, 2049
TRUE_SIZE = {
    "model_type": "minimind-o",
    "vocab_size": 6400,
    "hidden_size": 768,
    "intermediate_size": 2432,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 96,
    "bridge_layer": 3,
    "talker_hidden_size": 768,
    "num_talker_hidden_layers": 4,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
RANK = 256


def _linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def _norm(width):
    return nn.RMSNorm(width, 1e-6)


def _projection(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, inputs), nn.GELU(), nn.Linear(inputs, outputs), _norm(outputs))


class Block(nn.Module):
    def __init__(self, width, ffn, heads, kv_heads, head_dim):
        super().__init__()
        self.head_dim = head_dim
        self.input_layernorm, self.post_attention_layernorm = _norm(width), _norm(width)
        attention = self.self_attn = nn.Module()
        attention.q_proj, attention.o_proj = (
            _linear(width, heads * head_dim),
            _linear(heads * head_dim, width),
        )
        attention.k_proj, attention.v_proj = (_linear(width, kv_heads * head_dim) for _ in range(2))
        attention.q_norm, attention.k_norm = _norm(head_dim), _norm(head_dim)
        mlp = self.mlp = nn.Module()
        mlp.gate_proj, mlp.up_proj, mlp.down_proj = (
            _linear(width, ffn),
            _linear(width, ffn),
            _linear(ffn, width),
        )

    def forward(self, x, turn, cache):
        attention, mlp, h = self.self_attn, self.mlp, self.input_layernorm(x)
        q, k, v = (
            project(h).view(1, len(x), -1, self.head_dim).transpose(1, 2)
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        q, k = turn(attention.q_norm(q)), turn(attention.k_norm(k))
        if self in cache:
            k, v = (torch.cat(pair, 2) for pair in zip(cache[self], (k, v), strict=True))
        cache[self] = k, v
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=len(x) > 1, enable_gqa=True)
        x = x + attention.o_proj(mixed[0].transpose(0, 1).flatten(1))
        h = self.post_attention_layernorm(x)
        return x + mlp.down_proj(F.silu(mlp.gate_proj(h)) * mlp.up_proj(h))


class Stack(nn.Module):
    def __init__(self, layers, width, *sizes):
        super().__init__()
        self.layers = nn.ModuleList(Block(width, *sizes) for _ in range(layers))
        self.norm = _norm(width)

    def forward(self, x, first, cache):
        """Each block's output."""
        size = self.layers[0].head_dim
        angles = torch.arange(first, first + len(x))[:, None] * 1e6 ** (-torch.arange(0, size, 2) / size)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        cos, sin = torch.cat((cos, cos), 1), torch.cat((-sin, sin), 1)
        return [
            x := layer(x, lambda y: y * cos + y.roll(size // 2, -1) * sin, cache) for layer in self.layers
        ]


class Adapted(nn.Module):
    """A layer that the eight codebooks share, and a narrow correction for each."""

    def __init__(self, kind, inputs, outputs):
        super().__init__()
        self.base = kind(inputs, outputs)
        self.adapters = nn.ModuleList(
            nn.Sequential(kind(inputs, RANK), nn.GELU(), _linear(RANK, outputs)) for _ in range(CODEBOOKS)
        )


class Plain(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, voice = config["hidden_size"], config["talker_hidden_size"]
        keys = ("intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
        self.bridge = config["bridge_layer"]
        self.model = Stack(config["num_hidden_layers"], width, *(config[key] for key in keys))
        self.model.embed_tokens = nn.Embedding(config["vocab_size"], width)
        ffn = math.ceil(math.pi * voice / 64) * 64
        talker = self.talker = Stack(config["num_talker_hidden_layers"], voice, ffn, 8, 4, voice // 8)
        talker.embed_tokens = Adapted(nn.Embedding, AUDIO_IDS, voice)
        talker.lm_head = Adapted(_linear, voice, AUDIO_IDS)
        talker.embed_proj, talker.codec_proj = _projection(width, voice), _projection(voice, voice)
        talker.text_scale, talker.audio_scale = (nn.Parameter(torch.tensor(1.0)) for _ in range(2))
        talker.spk_proj = _linear(192, voice)
        for name, inputs in (("audio_proj", 512), ("vision_proj", 768)):
            mlp = nn.Sequential(
                nn.LayerNorm(inputs), nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, width)
            )
            self.add_module(name, nn.ModuleDict({"mlp": mlp}))

    def steps(self, prompt, tokens, steps):
        """Yields each text token as an int, and each frame as a tensor [8], as soon as it is known."""
        text, cache, first = torch.tensor(prompt), {}, 0
        audio, said = torch.full((len(prompt), CODEBOOKS), PAD), torch.full((steps, CODEBOOKS), PAD)
        codebooks = torch.arange(CODEBOOKS)
        for step in range(steps):
            states = self.model(self.model.embed_tokens(text), first, cache)
            token = 0
            if step < tokens:
                token = _draw_token(F.linear(self.model.norm(states[-1][-1]), self.model.embed_tokens.weight))
                yield token
            logits = self.talk(states[self.bridge], audio, first, cache)
            said[step, :step] = _draw_codes(logits, said[max(0, step - 3) : step])[:step]
            if step >= CODEBOOKS:
                yield said[step - CODEBOOKS + 1 + codebooks, codebooks]
            text, audio, first = torch.tensor([token]), said[step, None], len(prompt) + step

    def talk(self, bridge, audio, first, cache):
        talker = self.talker
        own = [adapter(ids) for adapter, ids in zip(talker.embed_tokens.adapters, audio.T, strict=True)]
        heard = (talker.embed_tokens.base(audio) + torch.stack(own, 1)).mean(1)
        x = talker.text_scale * talker.embed_proj(bridge) + talker.audio_scale * talker.codec_proj(heard)
        last = talker.norm(talker(x, first, cache)[-1][-1])
        return talker.lm_head.base(last) + torch.stack([adapter(last) for adapter in talker.lm_head.adapters])


def _draw_token(logits):
    chances, ids = (logits.float() / 0.75).softmax(0).sort(descending=True)
    return int(ids[torch.multinomial(chances * (chances.cumsum(0) - chances < 0.9), 1)])


def _draw_codes(logits, recent):
    logits = logits.float() / 0.2
    for ids in recent[:, :, None]:
        seen = logits.gather(1, ids)
        logits.scatter_(1, ids, torch.where(seen > 0, seen / 1.05, seen * 1.05))
    best, ids = logits.topk(50)
    return ids.gather(1, torch.multinomial(best.softmax(1), 1))[:, 0]


def load(folder, dtype):
    with torch.device("meta"):
        model = Plain(json.loads((folder / "config.json").read_text()))
    weights = torch.load(folder / "pytorch_model.bin", weights_only=True)
    del weights["lm_head.weight"]
    model.load_state_dict({name: weights.pop(name).to(dtype) for name in list(weights)}, assign=True)
    return model
