"""Speculative decoding beside the same server without it, over HTTP. Both must give the same text.

Rates are those of decoding, from the first token to the last, with SmolLM2 in int8.
"""

import argparse
import contextlib
import functools
import json
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.report import Table, machine, take_turns
from tests.support.processes import ServerProcess

MODEL = "HuggingFaceTB/SmolLM2-{}-Instruct"
TEXT = (
    "The old lighthouse stands on a rock at the mouth of the harbour. It was built in 1874, after three "
    "ships were lost in one winter. For a hundred years a keeper climbed its stairs every evening to light "
    "the lamp, and wrote the weather in a heavy book. Today the lamp turns by itself, and the house below "
    "is a small museum. Visitors can read the books, look through the great lens, and drink tea in the "
    "kitchen where the last keeper raised five children."
)
CODE = """def total_price(items, tax_rate, discount):
    subtotal = 0
    for item in items:
        if item.quantity < 0:
            raise ValueError("The quantity must not be negative.")
        subtotal += item.price * item.quantity
    if subtotal > 100:
        subtotal -= subtotal * discount
    shipping = 0 if subtotal > 50 else 4.99
    return round(subtotal * (1 + tax_rate) + shipping, 2)"""
RECORD = {
    "title": "The Keeper of the Northern Light",
    "author": "Margaret Ellison",
    "publisher": "Harbour Street Books",
    "year": 1987,
    "city": "Edinburgh",
    "summary": "A keeper and his five children spend a long winter on a rock at the mouth of a harbour.",
    "subjects": ["lighthouses", "family life", "shipwrecks", "weather records"],
}
# Each task's prompt, and words that show that the model has done it.
TASKS = {
    "editing": (f"Rename the function to order_total:\n\n```python\n{CODE}\n```", "def order_total(items"),
    "quoting": (f"Repeat this text exactly:\n\n{TEXT}", "the last keeper raised five children."),
    "JSON": (f"{json.dumps(RECORD)}\n\nRepeat this JSON, with the year changed to 1992.", '"year": 1992'),
    "new prose": ("Tell me a story about a fox who learns to sail.", "fox"),
}
CONFIGS = {"lookup": {"method": "ngram"}, "135M as draft": {"model": MODEL.format("135M")}}
# For each model: the method, the task, the clients and the target. The 135M can edit JSON, but not code.
RUNS = {
    "135M": [
        ("lookup", "quoting", 1, 2),
        ("lookup", "JSON", 1, 2),
        ("lookup", "new prose", 1, 0.95),
        ("lookup", "new prose", 8, 0.95),
    ],
    "360M": [
        ("lookup", "editing", 1, 2),
        ("135M as draft", "editing", 1, 1),
        ("135M as draft", "new prose", 1, 0.95),
    ],
}
TOKENS = 128


class Side:
    def __init__(self, server):
        self._client = server.ready().client()
        self._model = self._client.models.list().data[0].id

    def reply(self, prompt):
        """The text, and the seconds between its tokens."""
        messages = [{"role": "user", "content": prompt}]
        chunks = self._client.chat.completions.with_streaming_response.create(
            model=self._model, messages=messages, temperature=0, max_tokens=TOKENS, stream=True
        )
        with chunks as response:  # Parsed afterwards, so that the client leaves the cores to the server.
            lines = [(x, time.perf_counter()) for x in response.iter_lines() if x.startswith("data: {")]
        deltas = [(json.loads(x[6:])["choices"][0]["delta"].get("content"), at) for x, at in lines]
        texts, times = zip(*(pair for pair in deltas if pair[0]), strict=True)
        return "".join(texts), (times[-1] - times[0]) / (len(texts) - 1)

    def replies(self, prompt, clients, _round):
        """The same for several clients at once, each with a prompt of its own."""
        prompts = [prompt, *(f"{number}. {prompt}" for number in range(1, clients))]
        with ThreadPoolExecutor(clients) as pool:
            texts, seconds = zip(*pool.map(self.reply, prompts), strict=True)
        return texts, sum(seconds) / clients**2


def serve(size, config):
    flags = "--device", "cpu", "--text-only", "--asr-model", "none", "--quantization", "int8"
    return ServerProcess("serve", MODEL.format(size), *flags, "--speculative-config", config)


def compare(table, size, rounds):
    configs = {"plain": "none"} | {method: json.dumps(CONFIGS[method]) for method, *_ in RUNS[size]}
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(serve(size, config)) for name, config in configs.items()}
        sides = {name: Side(server) for name, server in servers.items()}
        for method, task, clients, target in RUNS[size]:
            prompt, proof = TASKS[task]
            turns = {x: functools.partial(sides[x].replies, prompt, clients) for x in (method, "plain")}
            results = take_turns(turns, rounds, warm_up=False).values()
            (texts, ours), (plain_texts, plain) = (zip(*each, strict=True) for each in results)
            assert texts == plain_texts, (texts, plain_texts)
            title = f"{size}, {method}: {task}" + f", {clients} clients" * (clients > 1)
            table.add(title, ours, plain, lambda x: f"{1 / x:.0f} tokens/s", target)
            table.require(f"{title} was not done: {texts[0][0]!r}", proof in texts[0][0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sizes", nargs="+", choices=RUNS, default=list(RUNS))
    args = parser.parse_args()
    print(machine())
    table = Table("plain decoding")
    for size in args.sizes:
        compare(table, size, args.rounds)
    table.finish()


if __name__ == "__main__":
    main()
