"""Tutti on SmolLM2-360M in each format, beside transformers on the weights that the format's library reads.

With --rounding, what `--quantization` loses instead. `make bench BENCH=quantized` installs the tools.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM, logging

from benchmarks.peers import FOLDER
from benchmarks.quantized import tools
from benchmarks.quantized.scores import passages, perplexity, tutti_logits
from benchmarks.report import Targets, machine

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
COMPARED_TOKENS = 64


def plain_model(root):
    """A copy, since ModelSlim refuses the links of the hub's cache."""
    if not (folder := root / "plain").exists():
        shutil.copytree(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]), folder)
    return folder


def make(edition, source, root):
    shutil.rmtree(root / edition, ignore_errors=True)
    packages = [FOLDER / "quantizers-for-autoawq"] * (edition == "awq") + [FOLDER / "quantizers"]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, packages)), "HF_HUB_OFFLINE": "1"}
    with (root / f"{edition}.log").open("w") as log:
        command = [sys.executable, "-P", tools.__file__, source, root, edition]
        subprocess.run(command, env=os.environ | variables, cwd=root, stdout=log, stderr=log, check=True)
    for path in source.glob("*token*.json"):
        shutil.copyfile(path, root / edition / path.name)


def reference_scores(source, weights, texts):
    config = LlamaConfig.from_pretrained(source)
    model = LlamaForCausalLM.from_pretrained(
        None, config=config, state_dict=load_file(weights), dtype="float32"
    )
    return model(texts[:1, :COMPARED_TOKENS]).logits[0], perplexity(
        lambda ids: model(ids[None]).logits[0], texts
    )


def compare_editions(editions, root, texts, targets):
    source = plain_model(root)
    print(f"\n| edition | made by | logits differ by | reference's perplexity | Tutti's |\n{'|---' * 5}|")
    for edition in editions:
        folder, weights = root / edition, root / f"{edition}.{tools.DEQUANTIZED}"
        if not weights.exists():
            make(edition, source, root)
        expected, theirs = reference_scores(source, weights, texts)
        exact = tutti_logits(folder, dtype="float32")(texts[0, :COMPARED_TOKENS])
        error, ours = (exact - expected).abs().max(), perplexity(tutti_logits(folder), texts)
        cells = (
            f"{error:.0e}{targets.require(f'logits of {edition}', error < 2e-3)}",
            f"{theirs:.3f}",
            f"{ours:.3f} ({ours / theirs - 1:+.2%}{targets.require(edition, abs(ours / theirs - 1) < 0.01)})",
        )
        print(f"| {edition} | {tools.EDITIONS[edition][0]} | {' | '.join(cells)} |", flush=True)
        weights.unlink()
        shutil.rmtree(folder)


def compare_rounding(models, texts):
    print(f"\n| model | `none` | `int8` | `int4` |\n{'|---' * 4}|")
    for model in models:
        exact, *others = (
            perplexity(tutti_logits(model, quantization=x), texts) for x in ("none", "int8", "int4")
        )
        cells = (f"{score:.2f} ({score / exact - 1:+.1%})" for score in others)
        print(f"| {model} | {exact:.2f} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--editions", nargs="+", choices=tools.EDITIONS, default=list(tools.EDITIONS))
    parser.add_argument("--rounding", nargs="*", metavar="MODEL", help="default: SmolLM2-135M and -360M")
    # With four, the standard error of a change in perplexity is up to 0.4%, too near the limit of 1%.
    parser.add_argument("--passages", type=int, default=16, help="of 256 tokens")
    parser.add_argument("--folder", type=Path, default=FOLDER / "editions", help="for 3 GB of files")
    args, targets = parser.parse_args(), Targets()
    torch.set_grad_enabled(False)
    logging.disable_progress_bar()
    print(machine())
    if args.rounding is None:
        args.folder.mkdir(parents=True, exist_ok=True)
        compare_editions(args.editions, args.folder.resolve(), passages(args.passages, 256), targets)
    else:
        compare_rounding(args.rounding or ("compact", MODEL), passages(args.passages, 256))
    targets.finish()


if __name__ == "__main__":
    main()
