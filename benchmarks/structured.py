"""How fast the thinker decodes under a JSON Schema, against free decoding of the same prompts and lengths.

Flags that it does not know go to `tutti stage thinker`, such as --model and --device.
"""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil

from benchmarks.report import machine
from tests.support.processes import StageProcess
from tests.support.schemas import SCHEMAS
from tutti.v1.prompt_pb2 import Prompt
from tutti.v1.thinker_pb2 import ThinkRequest
from tutti.v1.thinker_pb2_grpc import ThinkerServiceStub
from tutti_thinker.prompt.format_hint import format_hint

LEAST_SHARE = 0.9
SAMPLING = {"temperature": 0.7, "seed": 1, "max_tokens": 64}


def think(stub, start):
    *_, last = stub.Think(iter([ThinkRequest(start=start)]))
    return last.done


def request_pairs(stub, context):
    """For each schema, its request and a free one. Running each once also fills the prefix cache."""
    for schema, question in SCHEMAS.values():
        prompt = {
            "messages": [{"role": "user", "parts": [{"text": question}]}],
            "output_format": {"json_schema": json.dumps(schema)},
        }
        held = {"prompt": prompt, "sampling": SAMPLING}
        length = {"max_tokens": think(stub, held).tokens, "ignore_eos": True}
        told = question + format_hint(Prompt(**prompt), context)
        free = {"messages": [{"role": "user", "parts": [{"text": told}]}]}
        yield held, {"prompt": free, "sampling": SAMPLING | length}


def rates(stub, process, starts, concurrency):
    """Tokens for each second, and for each CPU second of the stage. Both include compiling the grammars."""
    began, spent = time.perf_counter(), sum(process.cpu_times()[:2])
    with ThreadPoolExecutor(concurrency) as pool:
        tokens = sum(pool.map(lambda start: think(stub, start).tokens, starts))
    return tokens / (time.perf_counter() - began), tokens / (sum(process.cpu_times()[:2]) - spent)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8])
    options, flags = parser.parse_known_args()
    print(machine())
    print("| Requests at once | Measure | Free | Under a schema | Share |\n| --- | --- | --- | --- | --- |")
    missed = False
    with StageProcess("thinker", "--asr-model", "none", *flags) as stage:
        stub = ThinkerServiceStub(grpc.insecure_channel(stage.ready().address))
        pairs = request_pairs(stub, stage.describe().info.max_model_len)
        process, kinds = psutil.Process(stage.popen.pid), list(zip(*pairs, strict=True))
        for concurrency in options.concurrency:
            rounds = [[rates(stub, process, x, concurrency) for x in kinds] for _ in range(options.rounds)]
            for index, measure in enumerate(("tokens/s", "tokens/CPU s")):
                held, free = (statistics.median(x[kind][index] for x in rounds) for kind in (0, 1))
                print(
                    f"| {concurrency} | {measure} | {free:.0f} | {held:.0f} | {held / free:.0%} |", flush=True
                )
                missed |= index == 0 and held < LEAST_SHARE * free
    sys.exit(missed)


if __name__ == "__main__":
    main()
