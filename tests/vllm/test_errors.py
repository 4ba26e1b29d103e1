"""vLLM's errors keep their meaning on the way to the client."""

from vllm.exceptions import QueueOverflowError, VLLMValidationError

from tutti_thinker.vllm.engine import _as_tutti_error


def test_a_bad_request_and_a_full_queue_are_not_faults_of_the_server():
    assert _as_tutti_error(VLLMValidationError("too long")).http_status == 400
    assert _as_tutti_error(QueueOverflowError()).http_status == 503
    assert _as_tutti_error(fault := RuntimeError()) is fault
