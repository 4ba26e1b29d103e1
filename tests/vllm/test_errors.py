"""vLLM's errors keep their meaning on the way to the client."""

import pytest
from vllm import exceptions

from tutti_thinker.vllm.engine import _as_tutti_error


@pytest.mark.skipif(not hasattr(exceptions, "QueueOverflowError"), reason="vLLM 0.23 has no such classes")
def test_a_bad_request_and_a_full_queue_are_not_faults_of_the_server():
    assert _as_tutti_error(exceptions.VLLMValidationError("too long")).http_status == 400
    assert _as_tutti_error(exceptions.QueueOverflowError()).http_status == 503
    assert _as_tutti_error(fault := RuntimeError()) is fault
