"""WebRTC calls from aiortc, with scripted stages. Every socket is on loopback."""

import asyncio
import contextlib
import re
import socket
import subprocess
import sys

import httpx
import numpy as np
import pytest
from aioice import stun

from tests.gateway.api.realtime.client import TRANSCRIBED, kinds, speech
from tests.gateway.api.realtime.test_session import QUESTION, STORY, Thinker, lasts, refusal, says
from tests.gateway.api.realtime.transport.caller import CALLS, SDP, caller, form, sdk
from tests.gateway.scripted import HOST, Stage, gateway, until
from tutti.errors import SetupError
from tutti.settings import GatewaySettings
from tutti_gateway.api.realtime.session import Session
from tutti_gateway.api.realtime.transport.ice import offered_hosts
from tutti_gateway.gateway import Gateway
from tutti_gateway.security import connections
from tutti_gateway.security.client_secrets import ClientSecret
from tutti_gateway.server import serve


def speaking(seconds=1, **settings):
    stages = Thinker(says(STORY)), Stage("talker", voices=["ann", "bob"]), Stage("code2wav", lasts(seconds))
    return gateway(*stages, **settings)


def candidates(sdp):
    return [(host, int(port)) for host, port in re.findall(r"a=candidate:\S+ 1 udp \d+ (\S+) (\d+)", sdp)]


def open_sessions(apis):
    return apis.gateway.shutdown.open_calls


@contextlib.contextmanager
def udp_socket():
    with socket.socket(type=socket.SOCK_DGRAM) as own:
        own.bind((HOST, 0))
        own.setblocking(False)
        yield own


async def test_a_spoken_question_through_openais_sdk_is_answered_on_the_track():
    async with speaking(api_key="sesame") as apis, caller() as client:
        settings = {"type": "realtime", "model": "gpt-realtime", "instructions": "Be brief."}
        secret = await sdk(apis, "sesame").realtime.client_secrets.create(session=settings)
        calls = sdk(apis, secret.value).realtime.calls
        voice = {"type": "realtime", "audio": {"output": {"voice": "bob"}}}
        await client.take((await calls.create(sdp=await client.offer(), session=voice)).response)
        assert set(candidates(client.answer)) == {(HOST, apis.gateway.settings.port)}
        session = (await client.next("session.created")).session
        assert (session.instructions, session.audio.output.voice) == ("Be brief.", "bob")
        client.microphone.say(speech(QUESTION))  # No packets follow, and that ends the turn too.
        events = kinds(await client.until("output_audio_buffer.stopped"))
        order = ["input_audio_buffer.speech_stopped", "response.done", "output_audio_buffer.stopped"]
        assert [kind for kind in events if kind in order] == order
        assert {TRANSCRIBED, "output_audio_buffer.started"} < set(events)
        assert "response.output_audio.delta" not in events
        await until(lambda: len(client.heard()) >= 50)
        tone = np.concatenate(client.heard()[:50])
        assert np.abs(np.fft.rfft(tone)).argmax() == pytest.approx(400, abs=2)

        call_id = client.location.removeprefix(f"{CALLS}/")
        twin = ClientSecret(secret.expires_at, settings).seal("sesame")
        for key, status in (("wrong", 401), (twin, 404)):
            answer = await apis.http.post(
                f"{client.location}/hangup", headers={"authorization": f"Bearer {key}"}
            )
            assert answer.status_code == status
        await calls.hangup(call_id)
        await until(lambda: client.peer.connectionState == "closed" and not open_sessions(apis))


@pytest.mark.parametrize("by_voice", [pytest.param(True, marks=pytest.mark.slow), False])
async def test_an_interruption_stops_the_track_and_cuts_the_history_where_the_track_was(by_voice):
    async with speaking(50) as apis, caller() as client:
        await client.dial(apis, audio={"input": {"turn_detection": {"create_response": False}}})
        await client.next("session.created")
        await client.ask("Count.")
        reply = (await client.next("response.done")).response
        await until(lambda: len(client.heard()) >= 10)
        if by_voice:
            client.microphone.say(speech(QUESTION))
        else:
            await client.send("output_audio_buffer.clear")
        assert (await client.next("output_audio_buffer.cleared")).response_id == reply.id
        cut = await client.next("conversation.item.truncated")
        await client.until_silent()
        assert cut.item_id == reply.output[0].id
        assert len(client.heard()) * 20 == pytest.approx(cut.audio_end_ms, abs=60)
        assert cut.audio_end_ms < 50_000


async def test_calls_share_a_port_and_a_limit_and_the_server_sends_nothing_to_an_offers_addresses(
    monkeypatch,
):
    monkeypatch.setattr(connections, "MAX_SESSIONS", 2)
    with udp_socket() as bystander:
        busy = bystander.getsockname()[1]
        ports = f"{busy}-{min(busy + 20, 65535)}"
        async with speaking(webrtc_ports=ports) as apis, caller() as first, caller() as second:
            offer = re.sub(r"(a=candidate:\S+ 1 udp \d+ \S+) \d+", rf"\1 {busy}", await first.offer())
            assert set(candidates(offer)) == {(HOST, busy)}
            await first.take(await apis.http.post(CALLS, content=offer, headers=SDP))
            await second.dial(apis, instructions="Second")
            (address,) = {*candidates(first.answer), *candidates(second.answer)}
            assert busy < address[1] <= busy + 20
            check = stun.Message(stun.Method.BINDING, stun.Class.REQUEST)
            check.attributes["USERNAME"] = re.search(r"ice-ufrag:(\S+)", first.answer)[1] + ":x"
            check.add_message_integrity(b"not the password")
            for stray in (b"", b"\0" * 20, b"\x80junk", bytes(check)):
                bystander.sendto(stray, address)
            assert not (await first.next("session.created")).session.instructions
            assert (await second.next("session.created")).session.instructions == "Second"
            with pytest.raises(BlockingIOError):
                bystander.recv(2000)
            assert await refusal(apis) == (503, "too_many_sessions")
            assert (await apis.http.post(CALLS, content=offer, headers=SDP)).status_code == 503
            await first.peer.close()
            await until(lambda: open_sessions(apis) == 1)
            await second.send("response.cancel")
            assert (await second.next("error")).error.code == "response_cancel_not_active"


async def test_bad_offers_are_refused_by_name_and_leave_nothing_open():
    async with speaking(allowed_origins=("https://app.example",)) as apis, caller() as client:
        offer = await client.offer()
        audio = offer[offer.index("m=audio") : offer.index("m=application")]
        for request, status, words in (
            ({"content": ""}, 400, "is not SDP"),
            ({"json": {"sdp": offer}}, 400, "application/sdp"),
            ({"content": "v=0\r\nm=audio x\r\n"}, 400, "cannot be used"),
            ({"content": offer.replace(audio, "")}, 400, "no audio section"),
            ({"content": offer.replace("opus", "speex")}, 400, "Opus"),
            ({"content": offer + audio * 8}, 400, "at most 8"),
            ({"content": re.sub("a=group.*\n", "", offer)}, 400, "BUNDLE"),
            ({"content": re.sub("a=ice-pwd.*\n", "", offer)}, 400, "password"),
            ({"content": re.sub("a=fingerprint.*\n", "", offer)}, 400, "fingerprint"),
            ({"content": offer.replace("t=0 0", "t=0 0\r\na=ice-lite")}, 400, "ICE Lite"),
            ({"content": offer + " " * (1 << 20)}, 413, "1 MiB"),
            (
                {"content": "x", "headers": {"content-type": "multipart/form-data"}},
                400,
                "form cannot be read",
            ),
            ({"files": {**form(offer, {}), "voice": (None, "bob")}}, 400, "unknown field"),
            ({"files": form(offer, [])}, 400, "JSON object"),
            (
                {"files": form(offer, {"audio": {"output": {"voice": "eve"}}})},
                400,
                "session.audio.output.voice",
            ),
            ({"content": offer, "params": {"model": "other"}}, 404, "other"),
            ({"content": offer, "headers": {"origin": "https://other.example"}}, 403, "--allowed-origins"),
        ):
            response = await apis.http.post(CALLS, **request)
            assert (response.status_code, words in response.text) == (status, True), response.text
        assert await refusal(apis, "/v1/realtime?call_id=rtc_1") == (400, "unsupported_parameter")
        await until(lambda: not open_sessions(apis))
        # As a file that an editor has saved.
        saved = {"sdp": ("offer.sdp", "\ufeff" + offer.replace("\r\n", "\n"))}
        await client.take(await apis.http.post(CALLS, files=saved, headers={"origin": "https://app.example"}))
        await client.next("session.created")


@pytest.mark.slow
async def test_an_offer_with_any_line_missing_cut_or_doubled_is_answered_or_refused(caplog):
    async with speaking() as apis, caller() as client:
        client.peer.addTransceiver("video")
        lines = (await client.offer()).splitlines()
        whole = await apis.http.post(CALLS, content="\r\n".join(lines))
        assert "a=inactive" in whole.text.partition("m=video")[2]
        crashes = []
        for n, line in enumerate(lines):
            for changed in ([], [line[:-1]], [line.partition(":")[0]], [line, line]):
                offer = "\r\n".join([*lines[:n], *changed, *lines[n + 1 :]])
                response = await apis.http.post(CALLS, content=offer)
                crashes += [] if response.status_code in (201, 400) else [(line, changed)]
                if location := response.headers.get("location"):
                    assert (await apis.http.post(f"{location}/hangup")).status_code == 200
        assert (crashes, open_sessions(apis)) == ([], 1)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.slow
async def test_calls_that_never_connect_or_whose_client_vanishes_are_ended(caplog):
    caplog.set_level("INFO", "tutti.requests")
    async with speaking(client_timeout_seconds=1) as apis, caller() as absent, caller() as vanishing:
        response = await apis.http.post(CALLS, content=await absent.offer(), headers=SDP)
        assert (response.status_code, open_sessions(apis)) == (201, 1)
        await vanishing.dial(apis)
        await vanishing.next("session.created")
        await vanishing.agent.close()
        await until(lambda: not open_sessions(apis))
        assert (await apis.http.post(f"{response.headers['location']}/hangup")).status_code == 404
    assert [getattr(x, "fields", {}).get("code") for x in caplog.records].count("call_lost") == 2


@pytest.mark.slow
async def test_a_drain_plays_the_reply_to_its_end_and_then_hangs_up():
    async with speaking() as apis, caller() as client, caller(has_channel=False) as silent:
        await client.dial(apis)
        await silent.dial(apis)
        await client.next("session.created")
        await client.ask("Count.")
        await client.next("output_audio_buffer.started")
        apis.gateway.shutdown.begin()
        events = await client.until("error")
        assert (events[-2].type, events[-1].error.code) == ("output_audio_buffer.stopped", "draining")
        await apis.serving
        await until(lambda: client.peer.connectionState == "closed")
        assert len(client.heard()) >= 50


@pytest.mark.slow
async def test_a_session_that_has_fallen_behind_gets_the_waiting_audio_at_once(monkeypatch):
    sizes, is_free = [], asyncio.Event()

    async def hear(_, pcm):
        sizes.append(len(pcm))
        await is_free.wait()

    monkeypatch.setattr(Session, "hear", hear)
    async with speaking() as apis, caller() as client:
        await client.dial(apis)
        await client.next("session.created")
        client.microphone.say(bytes(2 * 48_000))
        await until(lambda: sizes and client.microphone.is_idle)
        is_free.set()
        await until(lambda: sum(sizes) >= 2 * 48_000)
    assert 24_000 <= max(sizes) < 30_000


@pytest.mark.slow
async def test_a_reply_to_a_client_that_only_sends_comes_to_an_end():
    async with speaking() as apis, caller() as client:
        client.peer.getTransceivers()[0].direction = "sendonly"
        await client.dial(apis)
        await client.next("session.created")
        await client.ask("Count.")
        await client.next("output_audio_buffer.stopped")


@pytest.mark.slow
async def test_an_event_that_the_channel_cannot_carry_becomes_an_error():
    async with speaking() as apis, caller() as client:
        await client.dial(apis, instructions="x" * 300_000)
        assert (await client.next("error")).error.code == "event_too_large"
        await client.ask("Count.")
        await client.next("response.done")


async def test_the_answer_names_the_operators_address_and_what_the_operators_stun_server_sees():
    async def answer_once(server):
        data, sender = await asyncio.get_running_loop().sock_recvfrom(server, 2000)
        reply = stun.Message(
            stun.Method.BINDING, stun.Class.RESPONSE, stun.parse_message(data).transaction_id
        )
        reply.attributes["XOR-MAPPED-ADDRESS"] = ("127.0.0.3", 1234)
        server.sendto(bytes(reply), sender)

    with udp_socket() as server:
        flags = {
            "webrtc_address": ("127.0.0.2",),
            "webrtc_stun_server": (f"{HOST}:{server.getsockname()[1]}",),
        }
        async with speaking(**flags) as apis, caller() as client:
            asking = apis.http.post(CALLS, content=await client.offer(), headers=SDP)
            response, _ = await asyncio.gather(asking, answer_once(server))
            assert candidates(response.text)[:2] == [
                ("127.0.0.2", apis.gateway.settings.port),
                ("127.0.0.3", 1234),
            ]
    assert offered_hosts(["0.0.0.0"]) and "0.0.0.0" not in offered_hosts(["0.0.0.0"])
    with pytest.raises(SetupError, match="set --host"):
        await serve(Gateway(GatewaySettings(thinker=(f"{HOST}:1",), webrtc_address=("192.0.2.1",))))


@pytest.mark.slow
async def test_the_default_model_hears_and_answers_a_call(compact):
    async with (
        httpx.AsyncClient(base_url=compact.url, timeout=60, trust_env=False) as http,
        caller() as client,
    ):
        settings = {"temperature": 0, "max_output_tokens": 16}
        await client.take(await http.post(CALLS, files=form(await client.offer(), settings)))
        await client.next("session.created")
        client.microphone.say(speech(QUESTION))
        events = {event.type: event for event in await client.until("output_audio_buffer.stopped")}
    assert "capital of France" in events[TRANSCRIBED].transcript
    assert "Paris" in events["response.output_audio_transcript.done"].transcript
    assert len(client.heard()) > 25


@pytest.mark.slow
def test_the_gateway_starts_without_aiortc():
    code = "import sys, tutti_gateway.server; sys.exit('aiortc' in sys.modules or 'aioice' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
