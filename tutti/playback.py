"""Where a reply's speech goes: to a file, or to the speakers. It arrives as 16-bit mono PCM at 24 kHz."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tutti.errors import SetupError, file_errors, quoted
from tutti.sound import FORMATS, SAMPLE_RATE, whole_file

# The arguments that make each player read raw PCM from its standard input.
_PLAYERS = {
    "ffplay": f"-nodisp -autoexit -loglevel error -probesize 32 -f s16le -sample_rate {SAMPLE_RATE} -i -",
    "paplay": f"--raw --format=s16le --rate={SAMPLE_RATE} --channels=1",
    "pw-play": f"--raw --format s16 --rate {SAMPLE_RATE} --channels 1 -",
    "aplay": f"-q -t raw -f S16_LE -r {SAMPLE_RATE} -c 1 -",
    "play": f"-q -t raw -e signed -b 16 -L -r {SAMPLE_RATE} -c 1 -",
}
# macOS's own player reads only files, so it starts when the reply has ended.
_FILE_PLAYER = "afplay"


class SpeechFile:
    """Written at the end, so that a reply that fails leaves an older file as it was."""

    def __init__(self, path: Path) -> None:
        self._format = path.suffix.lower().removeprefix(".")
        if self._format not in FORMATS:
            raise SetupError(
                f"Cannot tell a format from {quoted(path.name)}. End it in one of .{', .'.join(FORMATS)}."
            )
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise SetupError(f"Cannot write {quoted(str(path), 200)}. Name a file in a writable folder.")
        self.path = path
        self._pcm = bytearray()

    def write(self, pcm: bytes) -> None:
        self._pcm += pcm

    def finish(self) -> None:
        with file_errors(f"Cannot write {quoted(str(self.path), 200)}"):
            self.path.write_bytes(whole_file(bytes(self._pcm), self._format))

    def close(self) -> None:
        self._pcm.clear()


class StreamPlayer:
    def __init__(self, name: str) -> None:
        self._name = name
        self._process = subprocess.Popen(
            [name, *_PLAYERS[name].split()], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
        )
        # A player reads in real time, and the text must not wait for it.
        self._feeder = ThreadPoolExecutor(1)

    def write(self, pcm: bytes) -> None:
        self._feeder.submit(self._feed, pcm)

    def finish(self) -> None:
        self._feeder.shutdown()
        self._process.communicate()
        _check_exit(self._name, self._process.returncode)

    def close(self) -> None:
        self._process.kill()
        self._feeder.shutdown(cancel_futures=True)
        self._process.wait()

    def _feed(self, pcm: bytes) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `finish` reports a player that has failed.
            self._process.stdin.write(pcm)
            self._process.stdin.flush()


class FilePlayer(SpeechFile):
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        super().__init__(Path(self._folder.name, "reply.wav"))

    def finish(self) -> None:
        super().finish()
        _check_exit(_FILE_PLAYER, subprocess.call([_FILE_PLAYER, self.path]))

    def close(self) -> None:
        self._folder.cleanup()


Listener = SpeechFile | StreamPlayer


def open_player() -> Listener:
    if name := next(filter(shutil.which, _PLAYERS), None):
        return StreamPlayer(name)
    if shutil.which(_FILE_PLAYER):
        return FilePlayer()
    raise SetupError(
        f"--play needs one of {', '.join(_PLAYERS)} or {_FILE_PLAYER} on PATH. "
        "Install FFmpeg, or write the speech with --output FILE."
    )


def _check_exit(name: str, status: int) -> None:
    if status:
        raise SetupError(f"{name} failed with status {status}. Check the sound device, or use --output FILE.")
