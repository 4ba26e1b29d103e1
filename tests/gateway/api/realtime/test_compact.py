"""/v1/realtime with the default model: real ASR, LLM and TTS."""

import subprocess
import sys
import wave
from pathlib import Path

from tests.gateway.api.realtime.client import TRANSCRIBED, connect, silence, sound_of, speech
from tests.support.processes import clean_environment


async def test_two_spoken_turns_of_which_the_second_interrupts(compact):
    async with connect(compact.url, model="compact") as client:
        await client.update(temperature=0, max_output_tokens=400)
        await client.append(speech("Tell me a long story about a dragon.") + silence(800))
        assert "dragon" in (await client.next(TRANSCRIBED)).transcript.lower()
        await client.next("response.output_audio.delta")
        await client.update(max_output_tokens=16)
        await client.append(speech("What is the capital of France?") + silence(800))
        cut = await client.next("conversation.item.truncated")
        events = await client.until("response.done")
        await client.connection.conversation.item.retrieve(item_id=cut.item_id)
        kept = (await client.next("conversation.item.retrieved")).item.content[0].transcript
    written = next(x.transcript for x in client.seen if x.type == "response.output_audio_transcript.done")
    assert written.startswith(kept)
    assert kept != written
    assert "Paris" in events[-1].response.output[0].content[0].transcript
    assert len(sound_of(events)) > 48_000
    compact.wait_until_idle()


def test_the_example(compact, tmp_path):
    command = [sys.executable, Path(__file__).parents[4] / "examples/realtime.py", compact.url]
    result = subprocess.run(command, cwd=tmp_path, env=clean_environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "sky" in result.stdout.splitlines()[0].lower()
    with wave.open(str(tmp_path / "answer.wav")) as file:
        assert file.getnframes() > 24_000
