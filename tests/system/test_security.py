"""`tutti serve` over TLS, with a key, and past its capacity."""

import json

import pytest

from tests.gateway.security.test_tls import certified
from tests.support.processes import ServerProcess, run_tutti
from tutti.client import Client


@pytest.mark.slow
def test_a_flood_is_answered_or_told_to_wait_and_a_batch_gets_through(tmp_path):
    files = certified(tmp_path)
    flags = "--ssl-certfile", files.cert, "--ssl-keyfile", files.key, "--api-key", "sesame"
    room = "--max-concurrent-requests", 2, "--max-queued-requests", 4
    with ServerProcess("serve", *flags, *room, "--asr-model", "none", "--image-model", "none") as server:
        server.wait_until(lambda: "ready at https://" in server.log)
        url = server.url.replace("http:", "https:")
        env = {"TUTTI_URL": url, "TUTTI_API_KEY": "sesame", "TUTTI_SSL_CA_CERTS": files.authority}
        load = "--concurrency", 40, "--requests", 40, "--max-tokens", 24, "--ignore-eos", "--speech"
        report = json.loads(run_tutti("bench", *load, "--json", "-", env=env).stdout)
        answered = [x for x in report["each"] if not x["error"]]
        assert 6 <= len(answered) < 40
        assert all(x["audio_seconds"] > 1 for x in answered)
        assert all("--max-queued-requests" in error for error in report["errors"])

        (tmp_path / "input").write_text("Hello\n" * 12)
        batch = run_tutti("batch", tmp_path / "input", "-o", tmp_path / "out", "--max-tokens", 4, env=env)
        assert "12 answered" in batch.stdout, batch.stderr
        with Client(server.grpc_address, api_key="sesame", ca_certs=files.authority) as client:
            assert client.speak("Good morning.").audio
        assert "Traceback" not in server.log
        print({key: report[key] for key in ("failed", "underruns", "requests_with_underruns")})
