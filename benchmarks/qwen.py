"""Qwen2.5-Omni and Qwen3-Omni beside transformers' `generate`, on random weights of true width.

Both use the same weights and take turns. Tutti is asked over gRPC: the talker and vocoder rows call those
stages alone. transformers runs in this process. Its rates are the better of float32 and bfloat16, and all
rates include the prefill. A ratio above 1 is in Tutti's favour. It needs 12 GB of memory, and 3 GB in the
temporary folder. It exits with 1 if a target is missed.
"""

import argparse
import functools
import gc
import random
import string
import tempfile
import warnings
from pathlib import Path

import torch
import transformers

from benchmarks.qwen_models import NAMES, describe_cut, save_cut
from benchmarks.qwen_runners import Transformers, Tutti
from benchmarks.report import Table, add_dtype, machine
from tests.support.processes import ServerProcess

ROWS = ("thinker", "talker", "vocoder", "first-audio")
TEXT_TOKENS = 50
# A rate row's tokens for each client.
RATE_TOKENS = 32
CLIENTS = 8
CODES_PER_SECOND = {"qwen2_5_omni": 50, "qwen3_omni_moe": 12.5}


def questions(name, count, letters=6):
    """The same for the same name. They differ from their first block on, so no cache helps."""
    draw = random.Random(name)
    return ["".join(draw.choices(string.ascii_uppercase, k=letters)) for _ in range(count)]


def first_audio(compare, ours, peer, steps):
    def side(who):
        # Round 0 only warms up, here and below, so it is short.
        return lambda n: who.first_audio(
            *questions(f"audio {n}", 1, 48), *((TEXT_TOKENS, steps) if n else (2, 2))
        )

    prompt = peer.prompt_tokens("X" * 48)
    name = f"first audio: {prompt} prompt, {TEXT_TOKENS} text and {steps} speech tokens"
    compare(name, side(ours), side(peer), target=10)


def rates(compare, ours, peers, stage):
    @functools.cache
    def seconds(who, clients, n):
        asked = questions(f"{stage} {clients} {n}", clients if n else 1)
        return (who.write if stage == "thinker" else who.talk)(asked, RATE_TOKENS if n else 2)

    def best(clients, n):
        return min(seconds(peer, clients, n) for peer in peers)

    one, all_of_them = (functools.partial(seconds, ours, clients) for clients in (1, CLIENTS))
    compare(f"{stage}, one client", one, lambda n: best(1, n), tokens=RATE_TOKENS, target=1)
    # `generate` takes no request while it runs, so clients that come separately are served in turn.
    many, tokens = f"{stage}, {CLIENTS} clients; transformers", CLIENTS * RATE_TOKENS
    compare(f"{many} in turn", all_of_them, lambda n: CLIENTS * best(1, n), tokens=tokens, target=3)
    compare(f"{many} as one batch", all_of_them, lambda n: best(CLIENTS, n), tokens=tokens)


def vocoder(compare, ours, peer, seconds):
    config = peer.model.config
    groups = config.code2wav_config.num_quantizers if hasattr(config, "code2wav_config") else 1
    rows = round(seconds * CODES_PER_SECOND[config.model_type])
    codes = torch.randint(64, (rows, groups), generator=torch.Generator().manual_seed(0))
    compare(
        f"vocoding {seconds:g} s: Tutti streamed, transformers whole",
        lambda n: ours.vocode(codes if n else codes[:2]),
        lambda n: peer.vocode(codes if n else codes[:2]),
        target=0.667,  # At most 1.5 times the cost.
    )


def measure(table, kind, folder, options):
    def compare(name, ours, theirs, **more):
        if options.tiny:
            more.pop("target", None)
        table.compare(
            f"{NAMES[kind].partition('-Omni')[0]}-Omni {name}", ours, theirs, options.rounds, **more
        )

    # Most rows time one stage alone, beside a transformers that has every core.
    flags = ["--device", "cpu", "--threads", torch.get_num_threads(), "--max-model-len", 4096]
    flags += ["--dtype", options.dtype, "--code2wav-dtype", "float32"]
    with ServerProcess("serve", folder, "--image-model", "none", *flags) as server:
        peer, narrow = (Transformers(folder, dtype) for dtype in (torch.float32, torch.bfloat16))
        ours = Tutti(server.ready())
        for stage in ("thinker", "talker"):
            if stage in options.row:
                rates(compare, ours, (peer, narrow), stage)
        if "vocoder" in options.row:
            vocoder(compare, ours, peer, options.vocoder_seconds)
        if "first-audio" in options.row:
            faster = min((peer, narrow), key=lambda who: who.talk(questions("trial", 1), 8))
            first_audio(compare, ours, faster, options.speech_tokens or (40 if options.tiny else 800))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument("--row", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--rounds", type=int, default=1, choices=range(1, 10), metavar="1..9")
    parser.add_argument("--speech-tokens", type=int, help="the length of the first-audio reply (800)")
    parser.add_argument("--vocoder-seconds", type=float, default=4, help="the length of the vocoder's speech")
    parser.add_argument("--tiny", action="store_true", help="only check that the benchmark runs")
    add_dtype(parser)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", module="transformers")
    print(machine(), *(describe_cut(kind, options.tiny) for kind in options.family), sep="\n")
    table = Table("transformers")
    for kind in options.family:
        with tempfile.TemporaryDirectory() as root:
            measure(table, kind, save_cut(Path(root) / kind, kind, options.tiny), options)
        gc.collect()
    table.finish()


if __name__ == "__main__":
    main()
