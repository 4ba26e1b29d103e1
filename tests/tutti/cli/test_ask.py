import argparse
import asyncio
import base64
import contextlib
import io
import socket
import sys
import types
import wave

import av
import numpy as np
import pytest

from tests.gateway.scripted import Stage, gateway
from tests.support import clips, pictures
from tests.support.processes import run_tutti
from tutti.cli import ask as command
from tutti.cli import server
from tutti.cli.question import read_question
from tutti.cli.server import serves
from tutti.cli.terminal import harmless
from tutti.errors import TuttiError
from tutti.playback import SpeechFile, open_player


def ask(serving, *arguments, **options):
    return run_tutti("ask", "--url", serving.url, "--max-tokens", 8, "--seed", 1, *arguments, **options)


def fake_player(folder, name, source="sys.stdin.buffer"):
    """A program of that name, which keeps what it was given to play."""
    kept = folder / "played"
    (folder / name).write_text(
        f"#!{sys.executable}\nimport sys\nopen({str(kept)!r}, 'wb').write({source}.read())\n"
    )
    (folder / name).chmod(0o755)
    return kept


def video():
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("mpeg4", 1, width=16, height=16)
        container.mux([*stream.encode(av.VideoFrame(16, 16, "yuv420p")), *stream.encode(None)])
    return file.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_words_and_text_files_become_one_text(tmp_path, encoding):
    (tmp_path / "notes.wav").write_bytes("é\r\nb\r\n".encode(encoding))
    parts = read_question(["Sum", "up:", str(tmp_path / "notes.wav"), "x" * 5000])
    assert parts == [{"type": "text", "text": "Sum up:\n\né\nb\n\n" + "x" * 5000}]


def test_a_files_kind_comes_from_its_bytes(tmp_path):
    files = [
        (clips.encode(np.zeros(16_000), 16_000, container), "audio_url") for container in clips.CONTAINERS
    ]
    for data, kind in [*files, (b"\x89PNG\r\n\x1a\n\0\0", "image_url"), (video(), "video_url")]:
        (tmp_path / "file.txt").write_bytes(data)
        (part,) = read_question([str(tmp_path / "file.txt")])
        assert base64.b64decode(part[kind]["url"].partition(",")[2]) == data


@pytest.mark.parametrize(
    ("data", "words"), [(None, "no file"), (b"", "is empty"), (b"\0\1\2\xfe" * 9, "not a sound")]
)
def test_files_that_cannot_be_asked(tmp_path, data, words):
    if data is not None:
        (tmp_path / "question.wav").write_bytes(data)
    with pytest.raises(TuttiError, match=words):
        read_question([str(tmp_path / "question.wav")])


@pytest.fixture
def beside_docs(tmp_path, monkeypatch):
    (tmp_path / "docs").mkdir()
    (tmp_path / "link").symlink_to("gone")
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("beside_docs")
@pytest.mark.parametrize(
    "name",
    ["notes.md", "report.PDF", "/gone/my own long file.wav", "my file.wav", "docs/my notes.md", "docs/notes",
     "./notes", "~/gone-notes", "/gone/notes", "docs", "docs/", "link"],
)  # fmt: skip
def test_a_name_that_is_no_readable_file_is_not_sent_as_words(name):
    with pytest.raises(TuttiError, match=name):
        read_question([name, "summarise"])


@pytest.mark.usefixtures("beside_docs")
@pytest.mark.parametrize(
    "words",
    [["What goes in README.md"], ["/etc/hosts is for what?"], ["How do I open report.pdf"], ["and/or"],
     ["what", "are", "docs"], ["6", "/", "2"], ["explain", "Node.js"], ["explain", "os.path"],
     ["3.14"], ["km/h", "e.g."], ["https://example.com/a.html"]],
)  # fmt: skip
def test_ordinary_questions_are_not_taken_for_files(words):
    assert read_question(words) == [{"type": "text", "text": " ".join(words)}]


def test_control_characters_in_a_reply_are_escaped():
    assert harmless("a\x1b[2J\r\n\tb\x9b\u202e é") == "a\\x1b[2J\n\tb\\x9b\\u202e é"


@pytest.mark.parametrize("extension", ["wav", "MP3", "flac", "opus", "ogg", "aac", "m4a"])
def test_the_extension_gives_the_format(tmp_path, extension):
    file = SpeechFile(tmp_path / f"reply.{extension}")
    file.write(bytes(48_000))
    file.finish()
    with av.open(file.path) as container:
        assert extension.lower() in f"{container.format.name} {container.streams.audio[0].codec_context.name}"
        seconds = sum(frame.samples / frame.sample_rate for frame in container.decode(audio=0))
    assert seconds == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name", ["reply.doc", "missing/reply.wav"])
def test_a_bad_output_fails_before_the_question_is_asked(tmp_path, name):
    with pytest.raises(TuttiError, match="Cannot"):
        SpeechFile(tmp_path / name)


def test_with_no_player_and_with_one_that_reads_only_files(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(TuttiError, match="ffplay"):
        open_player()
    kept = fake_player(tmp_path, "afplay", "open(sys.argv[1], 'rb')")
    player = open_player()
    player.write(b"\1\2" * 100)
    player.finish()
    player.close()
    assert kept.read_bytes().startswith(b"RIFF")
    assert kept.read_bytes().endswith(b"\1\2" * 100)


def test_a_spoken_question_is_answered_written_played_and_timed(compact, tmp_path):
    (tmp_path / "question").write_bytes(clips.question("What is the capital of France?"))
    kept = fake_player(tmp_path, "aplay")
    flags = "--temperature", 0, "--output", tmp_path / "reply.wav", "--play", "--timings"
    result = ask(compact, tmp_path / "question", *flags, env={"PATH": str(tmp_path)})
    assert (result.returncode, "Paris" in result.stdout) == (0, True), result
    with wave.open(str(tmp_path / "reply.wav")) as file:
        assert file.readframes(file.getnframes()) == kept.read_bytes() != b""
    for words in ("\nhearing ", "\ncode2wav ", "thinker -> talker", "bottleneck: ", "first audio"):
        assert words in result.stderr


def test_standard_input_gives_the_same_text_as_the_api(compact):
    result = ask(compact, "-", "--system", "Be brief.", "--temperature", 0, input="What is a dog?\n")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is a dog?"}]
    reply = compact.client().chat.completions.create(
        model="compact", messages=messages, max_tokens=8, temperature=0
    )
    assert (result.stdout, result.stderr) == (reply.choices[0].message.content.removesuffix("\n") + "\n", "")


def test_a_refusal_is_one_line_and_leaves_an_older_file(compact, tmp_path):
    (tmp_path / "reply.wav").write_bytes(b"older")
    result = ask(compact, "Hi", "--voice", "nobody", "--output", tmp_path / "reply.wav")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "no voice 'nobody'" in line) == (1, True)
    assert (tmp_path / "reply.wav").read_bytes() == b"older"


def test_a_server_that_is_not_there():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        assert not serves(url, "compact")
        (line,) = run_tutti("ask", "Hi", "--url", url).stderr.splitlines()
    assert "Cannot reach" in line


async def test_the_usual_server_is_used_unless_it_has_another_model(monkeypatch, capsys):
    def run(*flags):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        command.run(parser.parse_args(["Hi", *flags]))
        return capsys.readouterr()

    def own_server(served):
        started.append(served.model)
        return contextlib.nullcontext(types.SimpleNamespace(url=str(own.http.base_url).rstrip("/")))

    started, thinker = [], Stage("thinker")
    thinker.state = "loading"
    async with gateway(thinker) as usual, gateway(Stage("thinker", model="another")) as own:
        url = str(usual.http.base_url).rstrip("/")
        monkeypatch.setattr(server, "DoorSettings", lambda: types.SimpleNamespace(url=url))
        monkeypatch.setattr(command, "Supervisor", own_server)
        for name in ("TUTTI_MODEL", "TUTTI_URL"):
            monkeypatch.delenv(name, raising=False)
        for flags in ((), ("--model", "toy-thinker")):
            with pytest.raises(TuttiError, match="still loading"):
                await asyncio.to_thread(run, *flags)
        thinker.state = "serving"
        await usual.health_is(200)
        assert (await asyncio.to_thread(run)).out == "Hello there.\n"
        assert started == []
        assert "starting a server" in (await asyncio.to_thread(run, "--model", "another")).err
        assert started == ["another"]


def test_detail_goes_to_each_picture(tmp_path):
    (path := tmp_path / "a.png").write_bytes(pictures.picture())
    command.add_arguments(parser := argparse.ArgumentParser())
    body = command._request_body(parser.parse_args([str(path), "What?", "--detail", "high"]))
    picture, text = body["messages"][0]["content"]
    assert (picture["image_url"]["detail"], text) == ("high", {"type": "text", "text": "What?"})
