"""Replicas, drains, logs and each stage's own metrics, through real processes."""

import base64
import contextlib
import json
import queue
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx
import pytest

from tests.gateway.scripted import read_metrics
from tests.support import clips, stand_ins
from tests.support.processes import HOST, ServerProcess, StageProcess, wait_for
from tests.support.waiting import wait_while_alive
from tutti import probe, rpc
from tutti.v1.talker_pb2 import TalkRequest
from tutti.v1.talker_pb2_grpc import TalkerServiceStub
from tutti.v1.thinker_pb2 import ThinkRequest
from tutti.v1.thinker_pb2_grpc import ThinkerServiceStub

ROLES = ("thinker", "talker", "code2wav")
JSON_LOGS = ("--log-format", "json")
HTTP = httpx.Client(timeout=300, limits=httpx.Limits(max_keepalive_connections=0))


def stand_in(role, *flags, port=None):
    root = Path(__file__).parents[2]
    return StageProcess(role, *JSON_LOGS, *flags, port=port, program=stand_ins.PROGRAM, cwd=root)


def real_stage(role, port=None):
    return StageProcess(role, *JSON_LOGS, port=port)


def gateway_for(addresses, *flags):
    """`addresses` are pairs of a role and an address."""
    lists = [(f"--{role}", ",".join(at for own, at in addresses if own == role)) for role in ROLES]
    return ServerProcess("gateway", *JSON_LOGS, *flags, *(word for pair in lists for word in pair))


def wait_until_ready(gateway, stages):
    wait_while_alive([gateway, *stages], lambda: getattr(gateway.health(), "is_success", False))


def spoken(content, **fields):
    speech = {"modalities": ["text", "audio"], "audio": {"format": "pcm16"}}
    return {"messages": [{"role": "user", "content": content}], **speech, **fields}


def chat(server, body, **options):
    return HTTP.post(f"{server.url}/v1/chat/completions", json=body, **options)


def assert_repeats(response, text):
    assert response.status_code == 200, response.text
    message = response.json()["choices"][0]["message"]
    assert message["content"].split() == text.split()
    assert len(base64.b64decode(message["audio"]["data"])) == 2 * stand_ins.SAMPLES * len(text.split())


def assert_speaks(response, text):
    assert response.status_code == 200, response.text
    assert response.json()["usage"]["completion_tokens"] == 12


def requests_of(process):
    lines = [json.loads(line) for line in process.log.split("\n")[:-1] if line.startswith("{")]
    return [line for line in lines if line["message"] == "request"]


def scrape(url):
    return read_metrics(HTTP.get(f"{url}/metrics").text)


@pytest.mark.parametrize(
    ("start", "check"),
    [(stand_in, assert_repeats), pytest.param(real_stage, assert_speaks, marks=pytest.mark.slow)],
)
@pytest.mark.timeout(1800)
def test_both_replicas_work_and_a_rolling_restart_under_load_loses_nothing(start, check):
    places = [(role, rpc.free_port(HOST)) for role in ROLES for _ in range(2)]
    enough, text = threading.Event(), "Tell me about the sea and the sky"

    def keep_asking():
        answered = 0
        while not enough.is_set():
            check(chat(gateway, spoken(text, max_tokens=12, ignore_eos=True)), text)
            answered += 1
        return answered

    def has_worked(stage):
        for asker in askers:
            assert not asker.done(), asker.exception()
        return any(line["outcome"] == "ok" for line in requests_of(stage))

    def wait_until(condition):
        wait_while_alive([gateway, *stages.values()], condition)

    with contextlib.ExitStack() as stack:
        # The gateway first, and then the last stage: any order will do.
        gateway = stack.enter_context(gateway_for([(role, f"{HOST}:{port}") for role, port in places]))
        gateway.ready(503)
        stages = {place: stack.enter_context(start(place[0], port=place[1])) for place in reversed(places)}
        wait_until_ready(gateway, stages.values())
        clients = stack.enter_context(ThreadPoolExecutor(4))
        stack.callback(enough.set)
        askers = [clients.submit(keep_asking) for _ in range(4)]
        wait_until(lambda: all(map(has_worked, stages.values())))
        for (role, port), old in list(stages.items()):
            old.popen.terminate()
            assert old.popen.wait(150) == 0
            new = stages[role, port] = stack.enter_context(start(role, port=port))
            wait_until(lambda new=new: has_worked(new))
        enough.set()
        answered = sum(asker.result() for asker in askers)
        wait_until(lambda: len(requests_of(gateway)) == answered)
        assert {line["outcome"] for line in requests_of(gateway)} == {"ok"}


@pytest.fixture
def deployment():
    """One stand-in for each role, and a gateway that may fetch from this test's own website."""
    with contextlib.ExitStack() as stack:
        stages = {}
        for role in ROLES:
            port = rpc.free_port(HOST)
            stages[role] = stack.enter_context(stand_in(role, "--metrics-port", port))
            stages[role].url = f"http://{HOST}:{port}"
        addresses = [(role, stage.address) for role, stage in stages.items()]
        gateway = stack.enter_context(gateway_for(addresses, "--allow-private-media-urls"))
        wait_until_ready(gateway, stages.values())
        yield gateway, stages


def test_sigterm_to_all_at_once_spares_a_reply_in_progress_and_one_that_still_fetches(deployment, tmp_path):
    gateway, stages = deployment
    everyone, text = [gateway, *stages.values()], f"one {tmp_path / 'go'} two"
    with socket.create_server((HOST, 0)) as website, ThreadPoolExecutor(2) as clients:
        picture = {"type": "image_url", "image_url": {"url": f"http://{HOST}:{website.getsockname()[1]}/a"}}
        begun = clients.submit(chat, gateway, spoken(text))
        fetching = clients.submit(chat, gateway, spoken([{"type": "text", "text": "a b"}, picture]))
        wait_while_alive(everyone, lambda: all(x.describe().load.streams == 2 for x in stages.values()))
        for process in everyone:
            process.popen.terminate()
        for address in (gateway.grpc_address, *(stage.address for stage in stages.values())):
            wait_while_alive(everyone, lambda address=address: "does not serve" in probe.problem(address))
            assert not probe.problem(address, rpc.LIVENESS)
        assert scrape(stages["talker"].url)["tutti_replica_serving", "talker"] == 0
        (tmp_path / "go").touch()
        assert_repeats(begun.result(), text)
        with website.accept()[0] as visitor:
            visitor.recv(10_000)
            visitor.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nabc")
        assert_repeats(fetching.result(), "a b")
    assert [process.popen.wait(60) for process in everyone] == [0] * 4


def test_each_process_logs_and_counts_a_request_under_one_id(deployment):
    gateway, stages = deployment
    reply = chat(gateway, spoken("swordfish is the word"))
    wait_while_alive(stages.values(), lambda: all(map(requests_of, stages.values())))
    counted = {role: scrape(stage.url) for role, stage in stages.items()}
    failure = chat(gateway, spoken("swordfish bug"), headers={"x-request-id": "mine"})
    assert (reply.status_code, failure.status_code) == (200, 500)
    for process in (gateway, *stages.values()):
        process.wait_until(lambda process=process: len(requests_of(process)) == 2)
        assert [line["id"] for line in requests_of(process)] == [reply.headers["x-request-id"], "mine"]
        assert "swordfish" not in process.log
    assert [requests_of(stages[role])[1]["outcome"] for role in ROLES] == ["error", "cancelled", "cancelled"]
    assert "in ponder" in stages["thinker"].log
    for role, stage in stages.items():
        own, metrics = requests_of(stage)[0], counted[role]
        assert requests_of(gateway)[0]["stages"][role]["total_seconds"] == own["total_seconds"]
        assert own["tokens"] == metrics["tutti_replica_tokens_total", role] == 4
        assert (
            metrics["tutti_replica_requests_total", "ok", role] == metrics["tutti_replica_serving", role] == 1
        )
        assert metrics["tutti_replica_device_memory_used_bytes", "cpu", role] > 10 << 20
    metrics = scrape(stages["thinker"].url)
    assert metrics["tutti_replica_errors_total", "internal", "thinker"] == 1
    assert metrics["tutti_replica_batch_size_count", "thinker"] == 6
    assert metrics["tutti_replica_busy_seconds_total", "thinker"] > 0.09


def test_a_cancelled_stream_never_passes_for_the_end_of_its_input():
    with stand_in("talker") as talker, grpc.insecure_channel(talker.ready().address) as channel:
        for number in range(300):
            unsent = queue.Queue()
            call = TalkerServiceStub(channel).Talk(iter(unsent.get, None))
            # The others are cancelled before their start message, which is no refusal either.
            if number % 3:
                unsent.put(TalkRequest(start={}))
                next(call)
            else:
                talker.wait_until(lambda: number > 30 or talker.describe().load.streams)  # noqa: B023
            call.cancel()
            unsent.put(None)
        talker.wait_until(lambda: not talker.describe().load.streams)
        outcomes = [line["outcome"] for line in requests_of(talker)]
    assert len(outcomes) >= 200
    assert set(outcomes) == {"cancelled"}


@pytest.mark.parametrize(("word", "reason"), [("deadlock", "computed nothing"), ("spin", "has run for 2 s")])
def test_a_stage_whose_step_hangs_ends_and_says_where(word, reason):
    with stand_in("thinker", "--impatient") as thinker, grpc.insecure_channel(thinker.address) as channel:
        thinker.ready()
        start = ThinkRequest(start={"prompt": {"messages": [{"parts": [{"text": f"one {word}"}]}]}})
        with pytest.raises(grpc.RpcError) as caught:
            list(ThinkerServiceStub(channel).Think(iter([start])))
        assert (caught.value.code(), thinker.popen.wait(60)) == (grpc.StatusCode.UNAVAILABLE, 1)
        assert reason in thinker.log
        assert f"in {word}" in thinker.log


@pytest.mark.slow
def test_stages_drop_the_streams_of_a_gateway_that_has_frozen(deployment, tmp_path):
    gateway, stages = deployment
    with ThreadPoolExecutor(1) as client:
        client.submit(chat, gateway, spoken(str(tmp_path / "never")))
        wait_while_alive(stages.values(), lambda: all(x.describe().load.streams for x in stages.values()))
        gateway.popen.send_signal(signal.SIGSTOP)
        try:
            wait_for(lambda: not any(stage.describe().load.streams for stage in stages.values()), 55)
        finally:
            gateway.popen.kill()


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_reply(deployment, tmp_path):
    gateway, stages = deployment
    with ThreadPoolExecutor(1) as client:
        reply = client.submit(chat, gateway, spoken(str(tmp_path / "never")))
        wait_while_alive([gateway, *stages.values()], lambda: stages["thinker"].describe().load.running)
        stages["thinker"].popen.terminate()
        stages["thinker"].popen.send_signal(signal.SIGINT)
        assert stages["thinker"].popen.wait(60) == 0  # A drain would take 120 s.
        assert reply.result().status_code == 503


def test_the_probe_command_is_light_and_tells_by_its_status(compact):
    def run(address):
        command = [sys.executable, "-X", "importtime", "-m", "tutti.probe", address]
        return subprocess.run(command, capture_output=True, text=True)

    healthy = run(compact.stages()["talker"].address)
    assert (healthy.returncode, "torch" in healthy.stderr, "numpy" in healthy.stderr) == (0, False, False)
    with socket.socket() as unused:
        unused.bind((HOST, 0))
        assert run(f"{HOST}:{unused.getsockname()[1]}").returncode == 1


def test_the_gateway_alone_tells_what_the_real_stages_do(compact):
    sound = clips.encode(*clips.spoken("Name one river that flows through two countries."))
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(sound).decode()}}
    readings = []
    for _ in range(2):
        reply = chat(compact, spoken([part], max_tokens=5, ignore_eos=True, include_timings=True)).json()
        compact.wait_until_idle()
        readings.append({(key[0], key[-1]): value for key, value in scrape(compact.url).items()})

    def grown(name, role="thinker"):
        return readings[1][f"tutti_stage_{name}", role] - readings[0][f"tutti_stage_{name}", role]

    assert grown("prefix_cache_queries_total") == reply["usage"]["prompt_tokens"]
    assert grown("prefix_cache_hits_total") == reply["timings"]["stages"][0]["cached_tokens"] > 0
    assert grown("media_cache_hits_total") == grown("media_cache_queries_total") == 1
    accepted = grown("spec_decode_num_accepted_tokens_total")
    assert grown("batch_size_sum") == grown("batch_size_count") >= 5 - accepted
    assert readings[1]["tutti_stage_kv_cache_usage_ratio", "thinker"] == 0
    for role in ROLES:
        assert 0 < grown("busy_seconds_total", role) < reply["timings"]["total_seconds"]
        assert readings[1]["tutti_stage_device_memory_used_bytes", role] > 100 << 20


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_serve_drains_on_sigterm_and_not_on_ctrl_c(number):
    body = json.dumps(spoken("Hi", max_tokens=3)).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
    with ServerProcess("serve") as server:
        server.wait_until(lambda: "ready at" in server.log)
        with socket.create_connection((HOST, httpx.URL(server.url).port), 300) as client:
            # Its body is still on its way, so no stage knows of it yet.
            client.sendall(head.encode())
            server.wait_until(lambda: scrape(server.url)["tutti_requests_in_flight",])
            server.popen.send_signal(number)
            if number == signal.SIGTERM:
                assert server.ready(503).health().json()["status"] == "draining"
                client.sendall(body)
                assert client.recv(12) == b"HTTP/1.1 200"
            assert server.popen.wait(60) == 0
