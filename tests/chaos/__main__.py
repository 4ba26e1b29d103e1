"""`make chaos`: mixed requests to three models, while stages are killed and frozen and clients drop."""

import argparse
import asyncio
import os
import sys

os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from tests.chaos.client import QUESTIONS
from tests.chaos.fleet import Fleet
from tests.chaos.run import Run, random_faults
from tests.chaos.scenarios import NAMES, scenario

parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
parser.add_argument("--requests", type=int, default=1000, help="in all, for the three models")
parser.add_argument("--seed", type=int, default=0, help="chooses the requests, the drops and the faults")
parser.add_argument("--only", choices=NAMES, help="run only this model's share")
args, has_failed = parser.parse_args(), False
for name in [args.only] if args.only else NAMES:
    with scenario(name) as chosen, Fleet(flags=chosen.flags) as fleet:
        print(f"{name}: starting a gateway, and two replicas of each stage", flush=True)
        fleet.start()
        requests = round(args.requests * chosen.share)
        print(f"sending {requests} requests, which takes some minutes", flush=True)
        run = Run(fleet, args.seed, len(QUESTIONS), chosen)
        report = asyncio.run(run.run(requests, random_faults(requests, args.seed)))
    print(report, flush=True)
    has_failed |= bool(report.problems)
sys.exit(has_failed)
