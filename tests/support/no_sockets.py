"""A pytest plugin for `make test-unit`: a test that needs a download or starts a server fails."""

import os
import sys
import tempfile

# huggingface_hub reads these when it is imported. The empty cache hides models that are already downloaded.
_empty_cache = tempfile.TemporaryDirectory()
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=_empty_cache.name)


def _refuse_sockets(event, arguments):
    if event in ("socket.bind", "socket.connect") and "PYTEST_CURRENT_TEST" in os.environ:
        raise RuntimeError("A unit test may not use a socket. Take this test out of tests/unit.txt.")


sys.addaudithook(_refuse_sockets)
