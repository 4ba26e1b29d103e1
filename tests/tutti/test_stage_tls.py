"""Mutual TLS between the gateway and the stages, with certificates made for each test."""

import asyncio
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import trustme

from tests.gateway.scripted import QUESTION, Stage, gateway
from tests.support import stand_ins
from tests.support.golden import MINIMIND
from tests.support.processes import HOST, ServerProcess, StageProcess, clean_environment, run_tutti
from tutti import probe, rpc, stage_tls
from tutti.errors import SetupError
from tutti.flags import to_flags, variable
from tutti.settings import ProcessSettings

OURS, THEIRS = trustme.CA(), trustme.CA()


@pytest.fixture
def issue(tmp_path):
    """Gives the three settings for a new certificate."""
    numbers = itertools.count()

    def settings(name=HOST, signer=OURS):
        leaf, stem = signer.issue_cert(name), tmp_path / str(next(numbers))
        files = {
            "certfile": leaf.cert_chain_pems[0],
            "keyfile": leaf.private_key_pem,
            "ca_certs": OURS.cert_pem,
        }
        for kind, pem in files.items():
            pem.write_to_path(f"{stem}.{kind}")
        return {f"stage_ssl_{kind}": f"{stem}.{kind}" for kind in files}

    return settings


def identity(settings):
    return stage_tls.identity(ProcessSettings(**settings))


def flags(settings):
    return to_flags(ProcessSettings(**settings))


async def test_each_address_of_a_host_name_is_verified_against_that_name(issue):
    first = Stage("thinker", host="127.0.0.2", tls=identity(issue("thinker.test")).for_server())
    second, impostor = (
        Stage("thinker", host=host, port=first.port, tls=identity(issue(name)).for_server())
        for host, name in (("127.0.0.3", "thinker.test"), ("127.0.0.4", "127.0.0.4"))
    )
    options = {"thinker": (f"thinker.test:{first.port}",), **issue("gateway.test")}
    hosts = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
    async with gateway(first, second, impostor, resolve=lambda _: hosts, **options) as apis:
        assert {(await apis.chat(QUESTION)).status_code for _ in range(4)} == {200}
        assert "does not name the host" in (await apis.health_is(200))["stages"][2]["problem"]
    assert [len(stage.starts) for stage in (first, second, impostor)] == [2, 2, 0]


@pytest.mark.parametrize(
    ("stages_signer", "gateways_signer", "words"),
    [
        (THEIRS, OURS, "is not signed by --stage-ssl-ca-certs"),
        (OURS, THEIRS, "a certificate that its --stage-ssl-ca-certs did not sign"),
        (None, OURS, "does not speak TLS"),
        (OURS, None, "asks for mutual TLS"),
    ],
)
async def test_health_tells_of_a_refused_handshake(issue, stages_signer, gateways_signer, words):
    thinker = Stage("thinker", tls=stages_signer and identity(issue(signer=stages_signer)).for_server())
    async with gateway(thinker, **issue(signer=gateways_signer) if gateways_signer else {}) as apis:
        async with asyncio.timeout(30):
            while words not in (await apis.health_is(503))["stages"][0]["problem"]:
                await asyncio.sleep(0.1)
        assert (await apis.chat(QUESTION)).status_code == 503
    assert not thinker.starts


def test_a_stage_answers_only_a_probe_that_has_a_certificate(issue):
    own = issue("talker.test")
    options = {"program": stand_ins.PROGRAM, "cwd": Path(__file__).parents[2]}
    with StageProcess("talker", *flags(own), **options) as stage:
        stage.wait_until(lambda: not probe.problem(stage.address, "", identity(own)))
        assert stage.describe() is None
        for settings, status in ((own, 0), ({}, 1)):
            variables = clean_environment(**{variable(name): path for name, path in settings.items()})
            command = [sys.executable, "-m", "tutti.probe", stage.address]
            assert subprocess.run(command, env=variables, capture_output=True).returncode == status


@pytest.mark.parametrize("door_has_tls", [False, True])
def test_a_gateway_is_probed_with_its_own_settings(issue, door_has_tls):
    door = {name.removeprefix("stage_"): path for name, path in issue("tutti.test", THEIRS).items()}
    settings = issue() | (door if door_has_tls else {})
    variables = {variable(name): path for name, path in settings.items()}
    with ServerProcess("gateway", "--thinker", f"{HOST}:{rpc.free_port(HOST)}", env=variables) as server:
        server.wait_until(lambda: "listening on" in server.log)
        command = [sys.executable, "-m", "tutti.probe", server.grpc_address, "liveness"]
        result = subprocess.run(command, env=clean_environment(**variables), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_each_file_at_fault_is_named(issue, tmp_path):
    good, other = issue(), issue()
    (tmp_path / "junk").write_text("junk")
    assert identity({}) is None
    for name in good:
        flag = "--" + name.replace("_", "-")
        for path, words in (
            (None, f"needs {flag} too"),
            (str(tmp_path / "none"), f"^{flag} .* cannot be read: No such file"),
            (str(tmp_path / "junk"), f"^{flag} must be"),
        ):
            with pytest.raises(SetupError, match=words):
                identity(good | {name: path})
    with pytest.raises(SetupError, match=r"^--stage-ssl-keyfile must be the key of"):
        identity(good | {"stage_ssl_keyfile": other["stage_ssl_keyfile"]})


def test_serve_refuses_a_certificate_with_which_it_would_never_get_ready(issue):
    result = run_tutti("serve", "--port", rpc.free_port(HOST), *flags(issue("elsewhere.test")))
    assert result.returncode == 1
    assert "and name 127.0.0.1" in result.stderr
    with pytest.raises(SetupError, match="would be refused"):
        identity(issue(signer=THEIRS)).check_for_both_ends(HOST)


@pytest.mark.slow
def test_serve_runs_its_stages_under_mutual_tls(issue):
    own = issue()
    with ServerProcess("serve", MINIMIND, "--text-only", *flags(own)) as server:
        assert server.ready().chat(prompt={"token_ids": [1, 2]}, sampling={"max_tokens": 2})["done"]
        assert "mutual TLS" in probe.problem(server.stages()["thinker"].address)
        assert not probe.problem(server.grpc_address, "liveness", identity(own))
