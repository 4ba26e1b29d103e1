"""Kokoro's voices. Each is a file with one style vector for each length of phrase."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tutti.errors import SetupError, quoted
from tutti.hub import ModelFiles
from tutti.tensors import Array
from tutti_runtime.families.kokoro.graph import STYLE_WIDTH

# The first letter of a name, and espeak-ng's voice for its language. Japanese needs a dictionary of readings.
_LANGUAGES = {
    "a": "en-us", "b": "en", "e": "es", "f": "fr", "h": "hi", "i": "it", "p": "pt-br", "z": "cmn",
}  # fmt: skip
# The first voice of each language speaks it by default. For English, that is the one its makers grade best.
_PUBLISHED = """
    af_heart af_alloy af_aoede af_bella af_jessica af_kore af_nicole af_nova af_river af_sarah af_sky
    am_adam am_echo am_eric am_fenrir am_liam am_michael am_onyx am_puck am_santa
    bf_emma bf_alice bf_isabella bf_lily bm_daniel bm_fable bm_george bm_lewis
    zf_xiaoxiao zf_xiaobei zf_xiaoni zf_xiaoyi zm_yunjian zm_yunxi zm_yunxia zm_yunyang
    ef_dora em_alex em_santa ff_siwis hf_alpha hf_beta hm_omega hm_psi if_sara im_nicola
    pf_dora pm_alex pm_santa
""".split()  # noqa: SIM905
_ALL = "all"


@dataclass(frozen=True)
class Voice:
    name: str
    # None for a voice that is fetched from the hub when it is first used.
    path: Path | None = None

    @property
    def espeak_voice(self) -> str:
        """Empty if its language cannot be served. A name of another form than af_heart is American."""
        return _LANGUAGES.get(self.name[0] if re.match(r"[a-z][fm]_", self.name) else "a", "")

    def read(self, files: ModelFiles) -> Array:
        """[lengths, 256]: the decoder's style, then the prosody predictor's."""
        path = self.path or self._fetch(files)
        try:
            styles = np.frombuffer(path.read_bytes(), "<f4").reshape(-1, 2 * STYLE_WIDTH)
        except (OSError, ValueError):
            styles = np.empty((0, 0), np.float32)
        if not len(styles) or not np.abs(styles).max() < 1000:
            raise SetupError(f"{path} is not a Kokoro voice: rows of 256 float32 values. Download it again.")
        return styles

    def _fetch(self, files: ModelFiles) -> Path:
        try:
            return files.get(f"voices/{self.name}.bin")
        except SetupError as error:
            raise SetupError(
                f"The voice {self.name} is not at hand. {error.message} --voice also takes a folder of "
                "Kokoro's .bin voice files."
            ) from error


def find_voices(asked: Sequence[str], files: ModelFiles) -> list[Voice]:
    """The voices that `--voice` lists: names, .bin files, folders of them, and `all` of the model's own."""
    local = {item: _at(path) for item in asked if (path := Path(item).expanduser()).exists()}
    own = _in(Path(files.name).expanduser() / "voices") if files.is_local else list(map(Voice, _PUBLISHED))
    # A name may stand for a file in a folder that is listed too, so that it can be made the default.
    by_name = {voice.name.casefold(): voice for voices in (own, *local.values()) for voice in voices}
    found: dict[str, Voice] = {}
    for item in asked or [_ALL]:
        if item not in local and item != _ALL and item.casefold() not in by_name:
            raise SetupError(
                f"The voice {quoted(item, 200)} is not a file, a folder or a Kokoro voice that is served. "
                f"Give --voice a .bin file, a folder of them, or some of: {', '.join([*by_name, _ALL])}."
            )
        for voice in local.get(item) or (own if item == _ALL else [Voice(item)]):
            found.setdefault(voice.name.casefold(), by_name[voice.name.casefold()])
    if not found:
        raise SetupError(f"{files.name} has no voices/NAME.bin. Give --voice a folder of Kokoro's voices.")
    return list(found.values())


def _at(path: Path) -> list[Voice]:
    if not (voices := _in(path) if path.is_dir() else _servable([path])):
        raise SetupError(f"{path} has no Kokoro voice (NAME.bin) in a language that Tutti serves.")
    return voices


def _in(folder: Path) -> list[Voice]:
    order = {name: place for place, name in enumerate(_PUBLISHED)}
    return _servable(sorted(folder.rglob("*.bin"), key=lambda path: (order.get(path.stem, len(order)), path)))


def _servable(paths: Sequence[Path]) -> list[Voice]:
    return [voice for path in paths if (voice := Voice(path.stem, path)).espeak_voice]
