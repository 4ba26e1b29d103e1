"""A real stage that can be slowed: `python -m tests.support.slowed FOLDER stage ROLE [FLAGS]`.

While FOLDER has a file with the stage's role as its name, each step takes the seconds in that file longer.
The file "hearing" does the same to the thinker's media threads.
"""

import contextlib
import runpy
import sys
import threading
import time
from pathlib import Path

from tutti_runtime.stage.load_meter import meter

PROGRAM = (sys.executable, "-m", "tests.support.slowed")

if __name__ == "__main__":
    folder, role, working = Path(sys.argv.pop(1)), sys.argv[2], meter.working

    @contextlib.contextmanager
    def working_slowly(*arguments, **options):
        part = "hearing" if threading.current_thread().name.startswith("media") else role
        with working(*arguments, **options) as step:
            with contextlib.suppress(FileNotFoundError):
                time.sleep(float((folder / part).read_text()))
            yield step

    meter.working = working_slowly
    runpy.run_module("tutti", run_name="__main__")
