"""What Tutti is measured beside. `install.sh` puts the peers in `.peers`, where their models are too."""

import os
import tempfile
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
FOLDER = (ROOT / ".peers").resolve()
THREADS = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False))


def kept(name, make):
    """The file or folder of that name. If there is none, `make` writes it at the path that it is given."""
    path = FOLDER / name
    if not path.exists():
        FOLDER.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            make(Path(scratch, name))
            Path(scratch, name).rename(path)
    return path


def overlay(*names):
    """The variables under which this Python finds the packages of those peers before its own."""
    if missing := [name for name in names if not (FOLDER / name).exists()]:
        raise SystemExit(f"{missing[0]} is not installed. Run: make .peers/{missing[0]}.installed")
    folders = (*(FOLDER / name for name in names), ROOT)
    return {"PYTHONPATH": os.pathsep.join(map(str, folders)), "HF_HUB_OFFLINE": "1"}
