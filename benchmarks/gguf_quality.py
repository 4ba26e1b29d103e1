"""Tutti on GGUF files that llama.cpp has made, against the `gguf` library and against llama.cpp itself."""

import argparse

import gguf
import httpx
import torch
from transformers import LlamaConfig, LlamaForCausalLM, logging

from benchmarks.client import said
from benchmarks.peers import models
from benchmarks.peers.models import SMOLLM2, VOCABULARIES, vocabulary_header
from benchmarks.peers.servers import llama_cpp
from benchmarks.quantized.scores import passages, perplexity, tutti_logits
from benchmarks.report import Targets, machine
from tutti.gguf.files import open_gguf
from tutti_thinker.prompt.gguf_vocabulary import GgufVocabulary
from tutti_thinker.prompt.tokenizer import Turn, load_tokenizer

KINDS = ("Q4_0", "Q8_0", "Q4_K_M", "Q5_K_M", "Q2_K")
TOKENIZERS = ("llama-bpe", "llama-spm", "qwen2", "phi-3", "deepseek-coder", "starcoder", "command-r", "gpt-2")
COMPARED_TOKENS = 64
AWKWARD = (
    "It's 12345.67 °C, ISN'T it?\r\n\n\n   x  1  \t\n",
    "naïve cafe\u0301 東京 한국어 العربية 👩🏽‍🚀 \u00a0\u200b\ufeff ½²",
    "<|im_start|>user\n<|im_end|><|endoftext|> <s></s>",
    "def f(x):\n        return x**2  # ...!!!\n\n",
)
CHATS = (
    [said(AWKWARD[1])],
    [said("Be brief.", "system"), said(" Hi\n"), said("Yes?", "assistant"), said("?")],
)


def reference(path):
    """transformers in float32, on the weights that the library decodes."""
    config = LlamaConfig.from_pretrained(SMOLLM2)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    with torch.device("meta"):
        wanted = [name for name, _ in LlamaForCausalLM(config).named_parameters()]
    weights = {}
    for name in wanted:
        tensor = stored[names.get_name(name, (".weight",))]
        weight = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:
            weight = weight.view(-1, config.head_dim // 2, 2, weight.shape[1]).transpose(1, 2).flatten(0, 2)
        weights[name] = weight
    model = LlamaForCausalLM.from_pretrained(None, config=config, state_dict=weights, dtype="float32")
    return lambda ids: model(ids[None]).logits[0]


def post(server, route, **body):
    return httpx.post(server.url + route, json=body, timeout=300).raise_for_status().json()


def log_probability_gaps(server, ids, *sides):
    """Each side's mean difference on llama.cpp's five likeliest tokens, after every eighth token of `ids`."""
    gaps = []
    for end in range(8, len(ids) + 1, 8):
        answer = post(server, "/completion", prompt=ids[:end].tolist(), n_predict=1, n_probs=5)
        rows = torch.stack([logits[end - 1].float() for logits in sides]).log_softmax(1)
        gaps += [
            rows[:, x["id"]] - x["logprob"] for x in answer["completion_probabilities"][0]["top_logprobs"]
        ]
    return torch.stack(gaps).abs().mean(0).tolist()


def has_the_same_prompts(server, path):
    ours = load_tokenizer(open_gguf(str(path)))
    pairs = [(ours.encode_raw(text, True), text) for text in AWKWARD]
    for chat in CHATS:
        turns = [Turn(message["role"], [message["content"]]) for message in chat]
        pairs.append((ours.encode_chat(turns), post(server, "/apply-template", messages=chat)["prompt"]))
    return all(
        ids == post(server, "/tokenize", content=text, add_special=True)["tokens"] for ids, text in pairs
    )


def compare_weights(kinds, texts, targets):
    titles = (
        "logits differ by | reference's perplexity | Tutti's | from llama.cpp (the reference's) | prompts"
    )
    print(f"\n| file | types | {titles} |\n{'|---' * 7}|")
    for kind in kinds:
        path, start = models.gguf(SMOLLM2, kind), texts[0, :COMPARED_TOKENS]
        types = {gguf.GGMLQuantizationType(x.type).name for x in open_gguf(str(path)).header.tensors.values()}
        expected = reference(path)
        theirs, logits = perplexity(expected, texts), expected(start)
        del expected
        error = (tutti_logits(path, dtype="float32")(start) - logits).abs().max()
        served = tutti_logits(path)
        change = perplexity(served, texts) / theirs - 1
        with llama_cpp(SMOLLM2, kind, clients=1) as server:
            server.ready()
            gap, its_own = log_probability_gaps(server, start, served(start), logits)
            is_same = has_the_same_prompts(server, path)
        cells = (
            ", ".join(sorted(types - {"F32"})),
            f"{error:.0e}{targets.require(f'logits of {kind}', error < 2e-3)}",
            f"{theirs:.3f}",
            f"{change:+.2%}{targets.require(f'perplexity of {kind}', abs(change) < 0.01)}",
            # Both round each layer's inputs to 8 bits, so llama.cpp's own error sets the scale.
            f"{gap:.3f} ({its_own:.3f}){targets.require(f'log probabilities of {kind}', gap < 2 * its_own)}",
            ("the same" if is_same else "differ") + targets.require(f"prompts of {kind}", is_same),
        )
        print(f"| {kind} | {' | '.join(cells)} |", flush=True)


def compare_tokenizers(names, targets):
    """llama.cpp's source has real vocabularies, each with awkward texts and the ids that they must give."""
    print(f"\n| tokenizer | texts with llama.cpp's ids |\n{'|---' * 2}|")
    for name in names:
        path = VOCABULARIES / f"ggml-vocab-{name}.gguf"
        tokenizer = GgufVocabulary(vocabulary_header(path)).tokenizer
        texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
        lines = path.with_suffix(".gguf.out").read_text().splitlines()
        same = sum(
            tokenizer.encode(text, add_special_tokens=False).ids == list(map(int, line.split()))
            for text, line in zip(texts, lines, strict=True)
        )
        print(f"| {name} | {same} of {len(texts)}{targets.require(name, same == len(texts))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="*", default=KINDS, help="as llama-quantize names them")
    parser.add_argument("--tokenizers", nargs="*", default=TOKENIZERS, help="as llama.cpp's files name them")
    parser.add_argument("--passages", type=int, default=16, help="of 256 tokens")
    args, targets = parser.parse_args(), Targets()
    torch.set_grad_enabled(False)
    logging.disable_progress_bar()
    print(machine())
    compare_tokenizers(args.tokenizers, targets)
    compare_weights(args.kinds, passages(args.passages, 256), targets)
    targets.finish()


if __name__ == "__main__":
    main()
