"""Runs each framework's tests in its own environment, against one server. `make test-clients` calls this."""

import argparse
import contextlib
import os
import subprocess
import sys
from pathlib import Path

from tests.support.processes import ServerProcess

FOLDER = Path(__file__).parent
FRAMEWORKS = sorted(path.stem for path in FOLDER.glob("requirements/*.txt"))
# The default model samples its replies, so a wrong answer is asked for again. No other failure is.
OPTIONS = ["--confcutdir", FOLDER, "--reruns", "2", "--only-rerun", "WrongAnswerError", "--disable-warnings"]


def passes(python, framework, url, options):
    command = [python, "-m", "pytest", FOLDER / f"test_{framework}.py", *OPTIONS, *options]
    code = subprocess.run(command, env=os.environ | {"CLIENTS_SERVER_URL": url}).returncode
    return code in (0, 5)  # 5: `-k` chose none of this framework's tests.


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.")
    parser.add_argument("--environments", type=Path, required=True, help="holds a folder for each framework")
    parser.add_argument("--only", nargs="+", choices=FRAMEWORKS, default=FRAMEWORKS)
    parser.add_argument("--url", help="a server on loopback that serves `compact` (default: start one)")
    arguments, options = parser.parse_known_args()
    with contextlib.ExitStack() as stack:
        url = arguments.url or stack.enter_context(ServerProcess("serve")).ready().url
        pythons = {name: arguments.environments / name / "bin/python" for name in arguments.only}
        failed = [name for name, python in pythons.items() if not passes(python, name, url, options)]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


main()
