import logging
import os
import sys

import pytest
from hypothesis import settings

from tests.support.processes import ServerProcess
from tutti import telemetry

# The references run on torch in this process, beside the servers under test. Its threads must not spin.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
telemetry.opt_out()
# Servers and `LocalThinker` read this, so that no test fills the user's cache.
os.environ["TUTTI_WEIGHT_CACHE_DIR"] = "none"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """Another worker has the other core, so a second thread would keep each small operator waiting."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _no_stale_log_handler():
    """A command that runs in this process logs to the test's stderr, which is closed afterwards."""
    yield
    for handler in [x for x in logging.root.handlers if type(x) is logging.StreamHandler]:
        logging.root.removeHandler(handler)


@pytest.fixture(scope="session")
def compact():
    """`tutti serve` with the default model."""
    with ServerProcess("serve") as server:
        yield server.ready()
