import pytest

from tutti.activities import bottleneck
from tutti.v1.gateway_pb2 import ReplyDone


@pytest.mark.parametrize(
    ("stages", "gateway", "named"),
    [
        ({"thinker": {"work_seconds": 2}, "code2wav": {"input_wait_seconds": 9}}, {}, "thinker"),
        ({"talker": {"work_seconds": 2}, "thinker": {"output_wait_seconds": 9}}, {}, "talker"),
        ({"thinker": {"work_seconds": 2}, "code2wav": {"queue_wait_seconds": 9}}, {}, "code2wav"),
        ({"thinker": {"hearing_seconds": 2}}, {}, "hearing"),
        ({"thinker": {"paused_seconds": 2}}, {}, "admission"),
        ({}, {"admission_wait_seconds": 2}, "admission"),
        ({"code2wav": {"output_wait_seconds": 9}}, {"client_wait_seconds": 2}, "client"),
        ({"talker": {"work_seconds": 0}}, {}, ""),
    ],
)
def test_the_bottleneck_is_what_held_the_reply_longest(stages, gateway, named):
    reply = ReplyDone(**gateway)
    for role in ("thinker", "talker", "code2wav"):
        reply.stages.add(role=role, done={"tokens": 1, "work_seconds": 1} | stages.get(role, {}))
    assert bottleneck(reply) == named
