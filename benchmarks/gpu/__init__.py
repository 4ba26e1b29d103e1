"""`make check-gpu`. It runs from a bare checkout, on a machine where Tutti is not installed."""

import sys
from pathlib import Path

_ROOT = Path(__file__).parents[2]

sys.path += [str(folder) for folder in (_ROOT / "runtime", *sorted(_ROOT.glob("services/*")))]
