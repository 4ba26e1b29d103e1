"""Recordings of people, with transcripts: the telephone prompts of Debian's Asterisk packages, at 8 kHz.

The prompts are by Digium and its contributors, and the music is from opsound.org. Both are CC-BY-SA-3.0.
"""

import functools
import gzip
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tutti_runtime.media.audio import decode_audio

RATE = 16_000
LANGUAGES = ("en", "es", "fr", "it", "ru")
_UNPACKED = Path(__file__).parents[2] / ".tools" / "asterisk"


class UnavailableError(Exception):
    pass


@functools.cache
def _find(package, pattern):
    """A path from the package: where it is installed, or else from a copy that is unpacked here."""
    folder = _UNPACKED / package
    if installed := sorted(Path("/usr/share").glob(pattern)):
        return installed[0]
    if not folder.exists():
        _unpack(package, folder)
    return min((folder / "usr/share").glob(pattern))


def _unpack(package, folder):
    """Needs no root."""
    _UNPACKED.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_UNPACKED) as scratch:
        try:
            subprocess.run(["apt-get", "download", package], cwd=scratch, check=True, capture_output=True)
            subprocess.run(["dpkg-deb", "-x", *Path(scratch).glob("*.deb"), "files"], cwd=scratch, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise UnavailableError(
                f"Debian's package {package} is not installed, and `apt-get download` cannot fetch it."
            ) from error
        if not folder.exists():  # Another test process may have been quicker.
            Path(scratch, "files").rename(folder)


def _folder(language):
    pattern = f"asterisk/sounds/{language}_??_?_*/agent-pass.wav"
    return _find(f"asterisk-core-sounds-{language}-wav", pattern).parent


@functools.cache
def transcripts(language):
    """The words of each prompt, by its name."""
    package = f"asterisk-core-sounds-{language}"
    listing = gzip.decompress(_find(package, f"doc/{package}/core-sounds-*.txt.gz").read_bytes())
    pairs = (line.partition(": ") for line in listing.decode("utf-8-sig").splitlines())
    return {name: text.strip() for name, _, text in pairs if (_folder(language) / f"{name}.wav").exists()}


def prompt(name, language="en"):
    """The words and the samples."""
    return transcripts(language)[name], decode_audio((_folder(language) / f"{name}.wav").read_bytes())


def music(seconds, start=0, name="macroform-cold_day"):
    samples = decode_audio(_find("asterisk-moh-opsound-wav", f"asterisk/moh/{name}.wav").read_bytes())
    return samples[round(start * RATE) : round((start + seconds) * RATE)]


def hiss(seconds, level=0.002):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE)).astype(np.float32)


def joined(*parts, pause=0.4):
    """The words and the samples of prompts, and of other sounds, one after the other."""
    pairs = [part if isinstance(part, tuple) else ("", part) for part in parts]
    samples = np.concatenate([piece for _, sound in pairs for piece in (sound, hiss(pause))])
    return " ".join(text for text, _ in pairs if text), samples


def mixed(samples, noise, decibels):
    """The samples with the noise that far below them."""
    total = samples + noise[: len(samples)] * samples.std() / noise.std() / 10 ** (decibels / 20)
    return (total / max(1, np.abs(total).max())).astype(np.float32)
