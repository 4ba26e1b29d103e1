"""Finding and reading a Piper voice, whose ONNX graph is split between the talker and code2wav."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tutti.catalogue import Model
from tutti.errors import SetupError, quoted
from tutti.hub import ModelFiles, read_json
from tutti.v1.tensor_pb2 import DATA_TYPE_FLOAT32, TensorSpec
from tutti_runtime.checkpoints.onnx_graph import UnsupportedGraphError, read_model
from tutti_runtime.checkpoints.onnx_protos import ModelProto
from tutti_runtime.families.piper.spec import REPOSITORY

LATENT = "piper.latent"
SPEAKER_INPUT = "sid"

_DEFAULT_VOICE = "en_US-ljspeech-medium"
_NAME = re.compile(r"(?P<locale>(?P<language>[a-z]{2,3})_[A-Z]{2})-(?P<speaker>\w+)-(?P<quality>\w+)")
_DECODER_ENTRY = "dec.conv_pre.weight"


@dataclass(frozen=True)
class VoiceGraph:
    model: ModelProto
    # The value where the two halves meet, of shape [1, width, latent frames].
    latent: str
    width: int


@dataclass(frozen=True, eq=False)
class Voice:
    name: str
    path: Path
    sample_rate: int
    samples_per_row: int  # For each latent frame.
    espeak_voice: str
    phoneme_ids: Mapping[str, Sequence[int]]
    vowel_clusters: frozenset[tuple[str, ...]]
    noise_scale: float
    duration_noise_scale: float
    length_scale: float
    speaker_count: int
    # The speaker's id for each name that a request may ask for: NAME, then any NAME/SPEAKER.
    speakers: Mapping[str, int]

    def read_graph(self, *, lazy: bool = False) -> VoiceGraph:
        """`lazy` is as in `read_model`."""
        try:
            model = read_model(self.path, lazy=lazy)
        except UnsupportedGraphError as error:
            raise self.unsupported(str(error)) from error
        entry = next((node for node in model.graph.node if _DECODER_ENTRY in node.input), None)
        weight = next((item for item in model.graph.initializer if item.name == _DECODER_ENTRY), None)
        if entry is None or weight is None:
            raise self.unsupported(f"its graph has no {_DECODER_ENTRY}")
        return VoiceGraph(model, entry.input[0], weight.dims[1])

    def unsupported(self, reason: str) -> SetupError:
        return _unsupported(self.name, reason)


def find_voices(asked: Sequence[str]) -> list[Voice]:
    """The voices that `--voice` lists, each a Piper name, an .onnx file or a folder of them."""
    voices: dict[str, Voice] = {}
    for path, config_path in (files for item in asked or [_DEFAULT_VOICE] for files in _locate(item)):
        voice = _read(path, config_path)
        first = voices.setdefault(voice.name.casefold(), voice)
        if not first.path.samefile(path):
            raise SetupError(f"{first.path} and {path} would both be the voice {voice.name}. Rename one.")
    return list(voices.values())


def served_voices(model: Model, asked: Sequence[str]) -> list[Voice]:
    """The model's name may itself be a voice, or a folder of them. Those come before the `asked` ones."""
    is_voice = model.is_tts and model.checkpoint != REPOSITORY
    return find_voices([model.checkpoint, *asked] if is_voice else asked)


def latent_spec(widths: Iterable[int]) -> TensorSpec:
    """The tensor that the talker sends to code2wav, for voices whose latents have these widths."""
    distinct = sorted(set(widths))
    if len(distinct) > 1:
        raise SetupError(
            f"The voices have latents of different widths ({distinct}), so one stage cannot serve them. "
            "Give --voice either x_low voices alone, or none of them."
        )
    return TensorSpec(name=LATENT, dtype=DATA_TYPE_FLOAT32, width=distinct[0])


def _locate(item: str) -> list[tuple[Path, Path]]:
    """Each voice's graph and configuration."""
    path = Path(item).expanduser()
    if path.is_dir():
        if found := sorted(path.rglob("*.onnx")):
            return [_with_config(graph) for graph in found]
        raise SetupError(f"The folder {item} has no .onnx file. Give --voice a folder of Piper voices.")
    if path.is_file():
        return [_with_config(path)]
    if match := _NAME.fullmatch(item):
        return [_download(item, "{language}/{locale}/{speaker}/{quality}".format_map(match.groupdict()))]
    raise SetupError(
        f"The voice {quoted(item, 200)} is not a file, a folder or a Piper name. "
        "Give --voice an .onnx file, a folder of them, or a name such as en_US-john-medium. "
        "For one of Kokoro's voices, add --tts-model kokoro."
    )


def _download(name: str, folder: str) -> tuple[Path, Path]:
    files = ModelFiles(REPOSITORY, "--voice")
    try:
        # The small file first, so that a wrong name fails at once.
        config, graph = (files.get(f"{folder}/{name}{suffix}") for suffix in (".onnx.json", ".onnx"))
    except SetupError as error:
        raise SetupError(f"The voice {name} is not at hand. {error.message}") from error
    return graph, config


def _with_config(graph: Path) -> tuple[Path, Path]:
    if graph.suffix != ".onnx":
        raise SetupError(f"{graph} is not an .onnx file. Give --voice the voice's .onnx file.")
    return graph, graph.with_name(f"{graph.name}.json")


def _read(path: Path, config_path: Path) -> Voice:
    if not config_path.is_file():
        raise SetupError(f"{config_path} is missing. Put the voice's .onnx.json beside its .onnx file.")
    try:
        return _parse(path, read_json(config_path))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise SetupError(
            f"{config_path} is not a Piper voice's configuration ({error!r}). Download it again."
        ) from error


def _parse(path: Path, config: dict[str, Any]) -> Voice:
    name = path.stem
    # Some published voices spell it "PhonemeType.ESPEAK".
    kind = config.get("phoneme_type", "espeak").rpartition(".")[2].lower()
    if kind != "espeak":
        raise _unsupported(name, f"its phoneme_type is {quoted(kind)}, and only 'espeak' is served")
    inference = config.get("inference", {})
    count = int(config.get("num_speakers", 1))
    return Voice(
        name=name,
        path=path,
        sample_rate=int(config["audio"]["sample_rate"]),
        samples_per_row=int(config.get("hop_length", 256)),
        espeak_voice=str(config["espeak"]["voice"]),
        phoneme_ids=dict(config["phoneme_id_map"]),
        vowel_clusters=frozenset(map(tuple, config.get("vowel_clusters") or ())),
        noise_scale=float(inference.get("noise_scale", 0.667)),
        duration_noise_scale=float(inference.get("noise_w", 0.8)),
        length_scale=float(inference.get("length_scale", 1)),
        speaker_count=count,
        speakers=_speakers(name, count, config),
    )


def _speakers(name: str, count: int, config: dict[str, Any]) -> dict[str, int]:
    if count <= 1:
        return {name: 0}
    named = config.get("speaker_id_map") or {number: number for number in range(count)}
    speakers = {name: int(config.get("default_speaker_id", 0))}
    speakers |= {f"{name}/{speaker}": int(number) for speaker, number in named.items()}
    if not all(0 <= number < count for number in speakers.values()):
        raise ValueError(f"a speaker's id is not below num_speakers, {count}")
    return speakers


def _unsupported(name: str, reason: str) -> SetupError:
    return SetupError(f"The voice {name} cannot be used: {reason}. Choose another --voice.")
