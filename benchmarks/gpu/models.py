"""Checks of whole models: tiny ones against the CPU, and Qwen2.5-Omni-7B's vocoder and speed."""

import functools
import random
import statistics
import string
import tempfile
from pathlib import Path

import transformers

from benchmarks.gpu.bench import against, plain_backend
from benchmarks.gpu.chain import Chain
from benchmarks.gpu.peer import Peer
from benchmarks.gpu.sound import MAX_NOISE_DECIBELS, noise_decibels, sound
from benchmarks.report import Table
from tests.support.qwen import tiny
from tutti.catalogue import Model
from tutti.settings import StageSettings
from tutti_code2wav.families.qwen2_5_omni.vocoder import Qwen25OmniVocoder
from tutti_runtime.doctor.conformance.harness import share_of_tolerance
from tutti_runtime.tiny.quantized import THINKER_AND_TALKER, save_quantized

SPEED_UP, FIRST_AUDIO_SECONDS = 3, 0.3


def prompts(folder, name, count):
    """The same for the same name. They differ from their first block on, so no cache helps."""
    tokenizer, draw = transformers.AutoTokenizer.from_pretrained(folder), random.Random(name)
    questions = ("".join(draw.choices(string.ascii_uppercase, k=48)) for _ in range(count))
    return [tokenizer.encode(f"<|im_start|>user\n{x}<|im_end|>\n<|im_start|>assistant\n") for x in questions]


def agreement(bench, kind, layout=None):
    """A tiny model's greedy speech, from the prompt to the first samples, against the CPU's."""
    folder, (prompt,) = tiny(kind), prompts(tiny(kind), kind, 1)
    with tempfile.TemporaryDirectory() as root:
        if layout:
            folder = save_quantized(folder, Path(root, layout), layout, THINKER_AND_TALKER)
        chains = [
            Chain(folder, x, "float32") for x in (bench.backend, functools.partial(plain_backend, "cpu"))
        ]
        # The second run replays what the first recorded.
        *runs, (_, codes, samples) = (chains[n].first_audio(prompt, 8, 64, temperature=0) for n in (0, 0, 1))
    assert all(found == codes for _, found, _ in runs), "the talker's codes differ from the CPU's"
    return max(share_of_tolerance(found, samples, 1e-2) for *_, found in runs)


def speaks(bench, kind, dtype):
    """In 16 bits, near ties send a tiny model's reply elsewhere than the CPU's."""
    *_, samples = Chain(tiny(kind), bench.backend, dtype).first_audio(*prompts(tiny(kind), kind, 1), 8, 64)
    assert samples.isfinite().all() and samples.std() > 1e-3, "its sound is silent or not a number"


def decode_transfers(bench, kind):
    counts = Chain(tiny(kind), bench.backend).decode_transfers(prompts(tiny(kind), kind, 3))
    line = "; ".join(f"{stage}: {x['uploads']} upload, {x['reads']} read" for stage, x in counts.items())
    assert all(x == {"uploads": 1, "reads": 1} for x in counts.values()) or bench.device == "cpu", line
    return line


def tf32(bench, folder):
    """Qwen2.5-Omni's vocoder as it runs by default, against float32."""
    codes, results = bench.size(400, 24), []
    for dtype in ("auto", "float32"):
        model, settings = Model(str(folder), "qwen2_5_omni"), StageSettings(dtype=dtype)
        speak = functools.partial(sound, Qwen25OmniVocoder(model, bench.backend("float32"), settings), codes)
        results.append((speak(), bench.seconds(speak)))
    sounds, seconds = zip(*results, strict=True)
    noise = noise_decibels(*sounds)
    line = f"error {noise:.0f} dB, {codes / 50:g} s of sound in {against(*seconds)}"
    assert noise < MAX_NOISE_DECIBELS, line
    return line


def speed(bench, folder):
    """Prints a table."""
    (tokens, steps), backend = bench.size((64, 200), (8, 48)), bench.backend()
    ours, peer = Chain(folder, bench.backend), Peer(folder, backend.device, backend.dtype)

    def asked(clients, number, use=""):
        return prompts(folder, f"{clients} {number} {use}", clients)

    own = functools.cache(lambda *round_: ours.rates(asked(*round_), tokens, steps))
    theirs = functools.cache(lambda *round_: peer.seconds(asked(*round_), tokens, steps))
    first = functools.cache(lambda number: ours.first_audio(*asked(1, number, "audio"), tokens, steps)[0])
    table, aimed = Table("transformers"), not bench.tiny
    for clients in (1, 8):
        for at, (stage, count) in enumerate({"thinker": tokens, "talker": steps}.items()):
            table.compare(
                f"{stage}, {clients} at once, {count} tokens each",
                lambda number, at=at, clients=clients: own(clients, number)[at],
                lambda number, at=at, clients=clients: theirs(clients, number)[at],
                bench.rounds,
                tokens=clients * count,
                target=SPEED_UP if aimed and clients == 1 else None,
            )
    table.compare("first audio", first, lambda number: sum(theirs(1, number)), bench.rounds)
    seconds = statistics.median(map(first, range(1, bench.rounds + 1)))
    table.require("first audio", seconds < FIRST_AUDIO_SECONDS or not aimed)
    line = f"first audio, without gRPC, in {seconds * 1e3:.0f} ms (aim: {FIRST_AUDIO_SECONDS * 1e3:.0f})"
    print(flush=True)
    try:
        table.finish()
    except SystemExit as missed:
        raise AssertionError(f"{line}. {missed}") from None
    return line
