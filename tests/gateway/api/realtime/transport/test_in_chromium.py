"""A call from Chromium, on a page of another origin, with the code that docs/webrtc.md gives."""

import asyncio
import re
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import pytest
from playwright.async_api import async_playwright

from tests.gateway.api.realtime.client import silence, speech
from tests.gateway.api.realtime.test_session import QUESTION
from tests.gateway.api.realtime.transport.caller import sdk
from tests.gateway.api.realtime.transport.test_calls import open_sessions, speaking
from tests.gateway.playground.conftest import FLAGS
from tests.gateway.scripted import HOST, until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[5]
# Chromium's WebRTC binds every interface that it finds, so it runs where there is only loopback.
ON_LOOPBACK_ALONE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
CALL = """async ([base, secret]) => {
    DOCUMENTED
    const seen = [];
    await new Promise((resolve) => events.addEventListener("message", ({data}) => {
        seen.push(JSON.parse(data).type);
        if (seen.at(-1) === "output_audio_buffer.stopped") resolve();
    }));
    const received = [...(await peer.getStats()).values()].find((x) => x.type === "inbound-rtp");
    peer.close();
    return [seen, received.totalAudioEnergy, response.headers.get("location")];
}"""


def test_a_call_from_chromium(tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH: apt-get install chromium")
    if not shutil.which("unshare") or subprocess.run([*ON_LOOPBACK_ALONE, "true"]).returncode:
        pytest.skip("needs `unshare`, `ip`, and the right to make a network namespace")
    with wave.open(str(microphone := tmp_path / "question.wav"), "wb") as file:
        file.setparams((1, 2, 24_000, 0, "NONE", ""))
        file.writeframes(silence(2000) + speech(QUESTION) + silence(1000))
    module = "tests.gateway.api.realtime.transport.test_in_chromium"
    subprocess.run([*ON_LOOPBACK_ALONE, sys.executable, "-m", module, microphone], cwd=ROOT, check=True)


async def serve_page(reader, writer):
    await reader.readline()
    writer.write(b"HTTP/1.0 200 OK\r\ncontent-type: text/html\r\n\r\n<title>App</title>")
    writer.close()


async def call(microphone):
    documented = re.search(r"```js\n(.*?)```", (ROOT / "docs/webrtc.md").read_text(), re.DOTALL)[1]
    app = await asyncio.start_server(serve_page, HOST, 0)
    origin = f"http://{HOST}:{app.sockets[0].getsockname()[1]}"
    flags = [
        "--allow-loopback-in-peer-connection",
        "--use-fake-ui-for-media-stream",
        f"--use-file-for-fake-audio-capture={microphone}%noloop",
    ]
    async with speaking(2, api_key="sesame", allowed_origins=(origin,)) as apis, async_playwright() as driver:
        secret = await sdk(apis, "sesame").realtime.client_secrets.create()
        browser = await driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=[*FLAGS, *flags]
        )
        page = await browser.new_page()
        await page.goto(origin)
        script = CALL.replace("DOCUMENTED", documented)
        seen, energy, location = await page.evaluate(script, [apis.gateway.settings.url, secret.value])
        assert seen[0] == "session.created"
        assert {"input_audio_buffer.speech_stopped", "response.done"} < set(seen) and "error" not in seen
        assert energy > 0.1  # A tone of amplitude 0.5 for two seconds has 0.5.
        assert location.startswith("/v1/realtime/calls/rtc_")
        await until(lambda: not open_sessions(apis))
        await browser.close()


if __name__ == "__main__":
    asyncio.run(asyncio.wait_for(call(sys.argv[1]), 120))
