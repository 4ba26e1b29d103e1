"""`make chaos`: mixed requests to the default model, while stages are killed and frozen and clients drop."""

import argparse
import asyncio
import os
import sys

os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from tests.chaos.client import QUESTIONS
from tests.chaos.fleet import Fleet
from tests.chaos.run import Run, random_faults

parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
parser.add_argument("--requests", type=int, default=1000)
parser.add_argument("--seed", type=int, default=0, help="chooses the requests, the drops and the faults")
args = parser.parse_args()
with Fleet() as fleet:
    print("starting a gateway, and two replicas of each stage", flush=True)
    fleet.start()
    print(f"sending {args.requests} requests, which takes some minutes", flush=True)
    run = Run(fleet, args.seed, len(QUESTIONS))
    report = asyncio.run(run.run(args.requests, random_faults(args.requests, args.seed)))
print(report)
sys.exit(bool(report.problems))
