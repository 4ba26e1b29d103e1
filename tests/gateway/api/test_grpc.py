"""The gRPC API of the real `compact` model."""

import base64
import random

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests.support import clips
from tests.support.processes import wait_for
from tutti import pieces
from tutti.v1.gateway_pb2 import (
    ChatRequest,
    ChatStart,
    GatewayServiceDescribeRequest,
    GatewayServiceDrawResponse,
    SpeakRequest,
    SpeechOptions,
    TranscribeRequest,
)
from tutti.v1.gateway_pb2_grpc import GatewayServiceStub
from tutti.v1.prompt_pb2 import Media, Message, Part, Prompt, Recording
from tutti.v1.stage_pb2 import MODALITY_AUDIO, Sampling
from tutti_gateway.api.grpc import in_pieces


@pytest.fixture(scope="module")
def channel(compact):
    with grpc.insecure_channel(compact.grpc_address) as opened:
        yield opened


@pytest.fixture(scope="module")
def stub(channel):
    return GatewayServiceStub(channel)


def test_describe_health_and_reflection(channel, stub):
    described = stub.Describe(GatewayServiceDescribeRequest())
    assert (described.model, [stage.serving for stage in described.stages]) == ("compact", [True] * 5)
    assert "tutti.v1.GatewayService" in ProtoReflectionDescriptorDatabase(channel).get_services()
    check, request = health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckRequest()
    wait_for(lambda: check(request).status == health_pb2.HealthCheckResponse.SERVING, 30)


def test_chat_with_media_past_one_message(stub):
    samples, rate = clips.spoken("What is the capital of France?")
    sound = clips.encode(samples, rate, to_rate=192_000, channels=8)
    assert len(sound) > 4 << 20
    prompt = Prompt(
        messages=[Message(role="user", parts=[Part(media=Media(modality=MODALITY_AUDIO, data=sound))])]
    )
    rest = [ChatRequest(media_piece=piece) for piece in pieces.detach_media(pieces.media_of(prompt))]
    start = ChatStart(prompt=prompt, modalities=[MODALITY_AUDIO], sampling=Sampling(max_tokens=5))
    call = stub.Chat(iter([ChatRequest(start=start), *rest]), metadata=[("x-request-id", "mine")])
    first, *middle, last = call
    assert dict(call.initial_metadata())["x-request-id"] == "mine"
    assert "france" in first.accepted.transcripts[0].lower()
    assert sum(event.HasField("delta") for event in middle) == last.done.completion_tokens == 5
    assert sum(len(event.audio) for event in middle) / 48_000 == pytest.approx(
        last.done.audio_seconds, abs=0.001
    )
    assert last.done.audio_seconds > 0


def test_transcribe_recognizes_what_speak_says(stub):
    speech = SpeechOptions(format="mp3", talker_sampling=Sampling(seed=1))
    file = b"".join(
        event.audio for event in stub.Speak(SpeakRequest(text="Good morning to you.", speech=speech))
    )
    start = Recording(media=Media(url=f"data:audio/mpeg;base64,{base64.b64encode(file).decode()}"))
    *segments, last = stub.Transcribe(iter([TranscribeRequest(start=start)]))
    assert "good morning" in "".join(event.segment.text for event in segments).lower()
    assert last.done.language == "en"


def test_an_error_has_a_status_and_names_its_field(stub):
    with pytest.raises(grpc.RpcError) as caught:
        list(stub.Chat(iter([ChatRequest(start=ChatStart(model="gpt-0"))])))
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND
    assert dict(caught.value.trailing_metadata())["tutti-param"] == "model"


@pytest.mark.parametrize(("whole_pieces", "extra_bytes", "count"), [(1, 0, 1), (2, 0, 2), (2, 1, 3)])
def test_a_large_picture_is_sent_in_pieces(whole_pieces, extra_bytes, count):
    data = random.Random(0).randbytes(whole_pieces * pieces.PIECE_BYTES + extra_bytes)
    sent = [
        event.picture for event in in_pieces(GatewayServiceDrawResponse(picture={"number": 3, "data": data}))
    ]
    assert [(x.number, x.continues) for x in sent] == [(3, True)] * (count - 1) + [(3, False)]
    assert b"".join(piece.data for piece in sent) == data
