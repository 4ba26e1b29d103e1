"""Qwen-Image beside diffusers' QwenImagePipeline, on random weights of true width and reduced depth.

Both use the same weights and all cores, and take turns. Tutti is asked over HTTP and returns PNG files;
diffusers is called in this process. Every picture is guided, and has a prompt that no cache has seen.

With one block, the VAE is a far larger part of a picture than it is with sixty. The row for one step leaves
it out, and is the better guide to the whole model.
"""

import argparse
import contextlib
import functools
import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import diffusers
import grpc
import httpx
import torch
import transformers

from benchmarks.report import Table, add_dtype, machine, peak_memory, timed
from tests.support.processes import ServerProcess
from tutti.v1.gateway_pb2 import GatewayServiceDrawRequest
from tutti.v1.gateway_pb2_grpc import GatewayServiceStub
from tutti_runtime.families.qwen_image.tiny import save_qwen_image

STEPS, SHORT, LONG, CLIENTS = 8, 4, 50, 4
NEGATIVE = " "
# The published widths, with 1 of 28 text layers and 1 of 60 blocks. diffusers' defaults are the published
# sizes of the denoiser and the VAE. The VAE keeps its depth.
TRUE_WIDTH = {
    "text": {
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 1,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    },
    "denoiser": {"num_layers": 1},
    "vae": {},
}


def word_tokenizer(text):
    """Each word of `text` is one token, so that prompts have about the length that they really have."""
    empty = transformers.Qwen2Tokenizer()
    return empty.train_new_from_iterator([text], vocab_size=2000, show_progress=False)


class Stock:
    def __init__(self, folder, side, dtypes):
        self.side = side
        self.pipelines = {}
        for name in dtypes:
            self.pipelines[name] = diffusers.QwenImagePipeline.from_pretrained(
                folder, dtype=getattr(torch, name)
            )
            self.pipelines[name].set_progress_bar_config(disable=True)
        # A trial of the whole pipeline would take minutes on a CPU that has no bfloat16 arithmetic.
        self.dtype = min(self.pipelines, key=self._product_seconds)
        self.pipeline = self.pipelines.pop(self.dtype)
        self.pipelines.clear()

    def _product_seconds(self, name):
        layer = self.pipelines[name].transformer.transformer_blocks[0].attn.to_q
        rows = torch.ones(64, layer.in_features, dtype=layer.weight.dtype)
        return min(timed(lambda: layer(rows)) for _ in range(3))

    def draw(self, prompts, steps):
        negatives = [NEGATIVE] * len(prompts)
        self.pipeline(prompts, negatives, width=self.side, height=self.side, num_inference_steps=steps)

    def short_behind_long(self, long_prompt, short_prompt):
        """Seconds for the short job, where jobs run in the order of their arrival."""
        first, *_ = self.step_ends(long_prompt, LONG)
        self.draw([short_prompt], SHORT)
        return time.perf_counter() - first

    def step_ends(self, prompt, steps, **options):
        marks = []

        def mark(_pipeline, _step, _time, tensors):
            marks.append(time.perf_counter())
            return tensors

        options |= {"width": self.side, "height": self.side, "callback_on_step_end": mark}
        self.pipeline(prompt, NEGATIVE, num_inference_steps=steps, **options)
        return marks

    def step_seconds(self, prompt):
        return mean_gap(self.step_ends(prompt, SHORT, output_type="latent"))


class Ours:
    def __init__(self, server, side):
        self.server, self.side = server, side
        self.http = httpx.Client(base_url=server.url, timeout=600)

    def draw(self, prompts, steps):
        """One client for each prompt."""
        body = {"negative_prompt": NEGATIVE, "size": f"{self.side}x{self.side}", "num_inference_steps": steps}

        def ask(prompt):
            self.http.post("/v1/images/generations", json=body | {"prompt": prompt}).raise_for_status()

        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(ask, prompts))

    def short_behind_long(self, long_prompt, short_prompt):
        """Seconds for a short job that is sent as the long one ends its first step."""
        with self.step_ends(long_prompt, LONG) as ends:
            next(ends)
            return timed(lambda: self.draw([short_prompt], SHORT))

    @contextlib.contextmanager
    def step_ends(self, prompt, steps):
        start = {"prompt": prompt, "negative_prompt": NEGATIVE, "width": self.side, "height": self.side}
        with grpc.insecure_channel(self.server.grpc_address) as channel:
            call = GatewayServiceStub(channel).Draw(GatewayServiceDrawRequest(start=start | {"steps": steps}))
            yield (time.perf_counter() for event in call if event.progress.step)
        self.server.wait_until_idle()

    def step_seconds(self, prompt):
        with self.step_ends(prompt, SHORT) as ends:
            return mean_gap(list(ends))


def mean_gap(times):
    return (times[-1] - times[0]) / (len(times) - 1)


def fresh_prompts():
    for thing, place, light in itertools.product(
        ("a cup of coffee", "a red bicycle", "a sleeping cat", "an old clock", "a bowl of pears"),
        ("on the table", "by a window", "in a narrow street", "under a tree"),
        ("at dawn", "in soft evening light", "in the rain", "at noon"),
    ):
        yield f"A photograph of {thing} {place} {light}, in sharp focus"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, choices=range(1, 6), metavar="1..5")
    parser.add_argument("--side", type=int, default=128, help="of each picture, in pixels")
    parser.add_argument("--tiny", action="store_true", help="tiny weights, to see that this script works")
    add_dtype(parser)
    args = parser.parse_args()
    for library in (diffusers, transformers):
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    if args.tiny:  # At this size, threads only wait for each other.
        torch.set_num_threads(1)
    template = diffusers.QwenImagePipeline(None, None, None, None, None).prompt_template_encode
    tokenizer = word_tokenizer("\n".join(map(template.format, fresh_prompts())))
    with tempfile.TemporaryDirectory() as folder:
        save_qwen_image(folder, **({} if args.tiny else TRUE_WIDTH), tokenizer=tokenizer)
        with ServerProcess("serve", folder, "--device", "cpu", "--dtype", args.dtype) as server:
            stock = Stock(folder, args.side, ["float32"] if args.tiny else ["float32", "bfloat16"])
            rows = stock.pipeline.encode_prompt(next(fresh_prompts()))[0].shape[1]
            print(f"{machine()}, diffusers {version('diffusers')} in {stock.dtype}")
            print(f"{args.side}x{args.side} pixels, {STEPS} guided steps, prompts of about {rows} tokens")
            table = compare(Ours(server.ready(), args.side), stock, args.rounds)
            print(f"\nPeak memory of all Tutti's processes: {peak_memory(server.popen.pid) / 1e9:.2f} GB")
    if not args.tiny:
        table.finish()


def compare(ours, stock, rounds):
    table, prompts = Table("diffusers"), fresh_prompts()

    def row(name, count, measure, rounds, target=None, warm_up=False):
        work = [list(itertools.islice(prompts, count)) for _ in range(rounds + 1)]
        sides = (lambda n, side=side: measure(side, work[n]) if n or warm_up else 0 for side in (ours, stock))
        table.compare(name, *sides, rounds, target=target)

    def drawing(side, batch):
        return timed(functools.partial(side.draw, batch, STEPS))

    row("one picture", 1, drawing, rounds, target=1, warm_up=True)
    row("one step of it", 1, lambda side, batch: side.step_seconds(*batch), rounds, target=1)
    # diffusers is given all four prompts in one call, as if they had come together.
    row(f"{CLIENTS} clients, a picture each", CLIENTS, drawing, rounds, target=1.1)
    row(
        f"{SHORT} steps, sent behind {LONG}", 2, lambda side, pair: side.short_behind_long(*pair), 1, target=5
    )
    return table


if __name__ == "__main__":
    main()
