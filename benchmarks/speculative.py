"""Speculative decoding beside the same server without it, over HTTP. Both must give the same text.

The default model drafts by prompt lookup. Then SmolLM2-135M drafts for SmolLM2-360M.
"""

import argparse
import contextlib
import functools
import json
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.report import Table, machine, take_turns
from tests.support.processes import ServerProcess

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
TEXT = (
    "The old lighthouse stands on a rock at the mouth of the harbour. It was built in 1874, after three "
    "ships were lost in one winter. For a hundred years a keeper climbed its stairs every evening to light "
    "the lamp, and wrote the weather in a heavy book. Today the lamp turns by itself, and the house below "
    "is a small museum. Visitors can read the books, look through the great lens, and drink tea in the "
    "kitchen where the last keeper raised five children."
)
MISSPELLED = TEXT.replace("stands", "stand").replace("were lost", "was lost").replace("evening", "evning")
RECORD = {
    "title": "The Keeper of the Northern Light",
    "author": "Margaret Ellison",
    "publisher": "Harbour Street Books",
    "year": 1987,
    "city": "Edinburgh",
    "summary": "A keeper and his five children spend a long winter on a rock at the mouth of a harbour.",
    "subjects": ["lighthouses", "family life", "shipwrecks", "weather records"],
}
# Each task's prompt, and its target with prompt lookup.
TASKS = {
    "editing": (f"Correct the spelling and grammar of this text:\n\n{MISSPELLED}", 2),
    "quoting": (f"Repeat this text exactly:\n\n{TEXT}", 2),
    "JSON": (f"{json.dumps(RECORD)}\n\nRepeat this JSON, with the year changed to 1992.", 2),
    "new prose": ("Tell me a story about a fox who learns to sail.", 0.95),
}
TOKENS, CLIENTS = 128, 8


class Side:
    def __init__(self, server):
        self._client = server.ready().client()
        self._model = self._client.models.list().data[0].id

    def reply(self, prompt):
        """The text, and the seconds from its first token to its last."""
        messages = [{"role": "user", "content": prompt}]
        chunks = self._client.chat.completions.with_streaming_response.create(
            model=self._model, messages=messages, temperature=0, max_tokens=TOKENS, stream=True
        )
        with chunks as response:  # Parsed afterwards, so that the client leaves the cores to the server.
            lines = [(x, time.perf_counter()) for x in response.iter_lines() if x.startswith("data: {")]
        deltas = [(json.loads(x[6:])["choices"][0]["delta"].get("content"), at) for x, at in lines]
        texts, times = zip(*(pair for pair in deltas if pair[0]), strict=True)
        return "".join(texts), (times[-1] - times[0]) / (len(texts) - 1)

    def replies(self, prompt):
        """The same for several clients at once."""
        with ThreadPoolExecutor(CLIENTS) as pool:
            texts, seconds = zip(
                *pool.map(self.reply, [f"{n}. {prompt}" for n in range(CLIENTS)]), strict=True
            )
        return texts, sum(seconds) / CLIENTS**2


def compare(table, title, model, config, works, rounds):
    flags = "--device", "cpu", "--text-only", "--asr-model", "none", "--quantization", "int8"
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(ServerProcess("serve", model, *flags, "--speculative-config", x))
            for x in (json.dumps(config), "none")
        ]
        sides = list(map(Side, servers))
        for name, (work, target) in works.items():
            turns = {n: lambda _, side=side, work=work: work(side) for n, side in enumerate(sides)}
            (texts, ours), (plain_texts, plain) = (
                zip(*results, strict=True) for results in take_turns(turns, rounds, warm_up=False).values()
            )
            assert texts == plain_texts, (texts, plain_texts)
            table.add(f"{title}: {name}", ours, plain, lambda x: f"{1 / x:.0f} tokens/s", target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("ngram", "draft_model"))
    args = parser.parse_args()
    print(machine())
    table = Table("plain decoding")
    works = {name: (functools.partial(Side.reply, prompt=x), aim) for name, (x, aim) in TASKS.items()}
    if args.only != "draft_model":
        batch = {"eight clients, new prose": (lambda x: x.replies(TASKS["new prose"][0]), 0.95)}
        compare(table, "lookup, 135M", SMALL, {"method": "ngram"}, works | batch, args.rounds)
    if args.only != "ngram":
        some = {name: (works[name][0], 0.95) for name in ("editing", "new prose")}
        compare(table, "135M drafts for 360M", LARGE, {"model": SMALL}, some, args.rounds)
    table.finish()


if __name__ == "__main__":
    main()
