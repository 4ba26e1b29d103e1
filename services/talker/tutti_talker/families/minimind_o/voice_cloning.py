"""MiniMind-O's voice cloning. A voice is a reference recording as Mimi's codes, and a speaker embedding."""

import functools
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tutti.errors import InvalidRequestError, SetupError, quoted
from tutti.hub import ModelFiles
from tutti.settings import ModelSettings
from tutti_runtime.checkpoints.reader import read_pickle
from tutti_runtime.families.minimind_o.mimi import CODE_COUNT, CODEBOOKS, open_mimi
from tutti_runtime.families.minimind_o.spec import SPEAKER_MODEL
from tutti_runtime.media.audio import ProbedAudio, TooLongError, probe_audio
from tutti_runtime.media.cancel import never
from tutti_talker.families.minimind_o.speaker_encoder import RATE, CamPlusPlus, log_mel

logger = logging.getLogger(__name__)

_SPEAKER_WIDTH = 192
_FOLDERS = ("", "speaker/", "model/speaker/")
_VOICE_FILES = ("voices.pt", "voices_unseen.pt")
# The hub's name for the weights, and the one that MiniMind-O's authors gave their copy.
_SPEAKER_FILES = ("campplus_cn_common.bin", "campplus_cn_common.pt")
_MIN_SECONDS, _MAX_SECONDS = 2.7, 120
_MAX_FRAMES = 300


@dataclass(frozen=True)
class RecordedVoice:
    codes: Tensor  # int64 [frames, 8]
    speaker: Tensor | None  # float32 [192]


def load_voices(settings: ModelSettings, files: ModelFiles) -> dict[str, RecordedVoice]:
    """The voices of --voice, then the checkpoint's own. Voice names are case-insensitive."""
    voices: dict[str, tuple[str, RecordedVoice]] = {}
    for name, voice in _voices_from_flag(settings):
        if name.casefold() in voices:
            raise SetupError(f"--voice gives the voice {quoted(name)} twice. Rename one, or leave it out.")
        voices[name.casefold()] = name, voice
    for filename in (folder + name for name in _VOICE_FILES for folder in _FOLDERS):
        if path := files.find(filename):
            for name, voice in _voices_in_file(path):
                voices.setdefault(name.casefold(), (name, voice))
    return dict(voices.values())


def _voices_from_flag(settings: ModelSettings) -> Iterator[tuple[str, RecordedVoice]]:
    encoder = _VoiceEncoder(settings)
    for entry in settings.voice:
        name, _, recording = (part.strip() for part in entry.partition("="))
        if entry.endswith(".pt") and (not recording or Path(entry).is_file()):
            yield from _voices_in_file(_file(entry))
        elif name and recording:
            yield name, encoder.voice(_file(recording))
        else:
            raise SetupError(
                f"--voice {quoted(entry)} is not a voice for MiniMind-O. "
                "Give NAME=RECORDING, or a .pt file of voices."
            )


def _file(name: str) -> Path:
    if not (path := Path(name).expanduser()).is_file():
        raise SetupError(f"--voice names {name}, which is not a file. Check the path.")
    return path


def _voices_in_file(path: Path) -> Iterator[tuple[str, RecordedVoice]]:
    for name, entry in read_pickle(path).items():
        codes, speaker = map((entry if isinstance(entry, dict) else {}).get, ("ref_codes", "spk_emb"))
        if not (name and isinstance(name, str) and isinstance(codes, Tensor) and _are_codes(codes)):
            raise SetupError(
                f"In {path}, {quoted(name)} is not a voice. A file of voices maps each name to `ref_codes`, "
                f"which are [{CODEBOOKS}, frames] whole numbers below {CODE_COUNT}, and `spk_emb`."
            )
        if speaker is not None and not _is_speaker(speaker):
            raise SetupError(
                f"In {path}, the `spk_emb` of {quoted(name)} is not {_SPEAKER_WIDTH} finite numbers. "
                "Make the voice again."
            )
        # Copies, since the file is memory-mapped, and may be overwritten while the stage runs.
        speaker = None if speaker is None else speaker.detach().float().clone()
        yield name, RecordedVoice(codes.T.long().contiguous().clone(), speaker)


def _are_codes(codes: Tensor) -> bool:
    if codes.ndim != 2 or len(codes) != CODEBOOKS or not codes.numel() or codes.is_floating_point():
        return False
    return 0 <= int(codes.min()) <= int(codes.max()) < CODE_COUNT


def _is_speaker(speaker: object) -> bool:
    return (
        isinstance(speaker, Tensor) and speaker.shape == (_SPEAKER_WIDTH,) and bool(speaker.isfinite().all())
    )


class _VoiceEncoder:
    """Turns recordings into voices. Its two models are not loaded until a recording is found valid."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._speaker_model = settings.value_of(SPEAKER_MODEL)

    @torch.no_grad()
    def voice(self, path: Path) -> RecordedVoice:
        sound, samples = _read(path)
        for notice in sound.notices:
            logger.warning("in the recording %s: %s", path, notice.message)
        _check(path, samples)
        speaker = None if self._speaker_model.lower() == "none" else self._speaker(samples)
        config = self._mimi.config
        samples = _sped_up(torch.from_numpy(sound.decode(config.sampling_rate, never)), config.sampling_rate)
        codes = self._mimi.encode(samples[None, None, : _MAX_FRAMES * config.frame_size]).audio_codes
        return RecordedVoice(codes[0].T.contiguous(), speaker)

    def _speaker(self, samples: Tensor) -> Tensor:
        wrong_weights = SetupError(
            f"The weights in {self._speaker_model} are not those of CAM++ with {_SPEAKER_WIDTH} "
            "outputs. Give --speaker-model the right ones, or 'none'."
        )
        mel = log_mel(_sped_up(samples, RATE))
        try:
            speaker = CamPlusPlus(self._speaker_weights)(mel)
        except (KeyError, AttributeError, RuntimeError) as error:
            raise wrong_weights from error
        if not _is_speaker(speaker):
            raise wrong_weights
        return speaker

    @functools.cached_property
    def _speaker_weights(self) -> dict[str, Tensor]:
        files = ModelFiles(self._speaker_model, "--speaker-model")
        return read_pickle(
            next(filter(None, map(files.find, _SPEAKER_FILES)), None) or files.get(_SPEAKER_FILES[0])
        )

    @functools.cached_property
    def _mimi(self) -> Any:
        config, checkpoint = open_mimi(self._settings)
        config.num_quantizers, config.decoder_config = CODEBOOKS, None
        # A lazy import: it takes seconds, and only a voice from a recording needs it.
        from transformers.models.mimi.modeling_mimi import MimiModel

        model = MimiModel(config).eval()
        for name, tensor in model.state_dict().items():
            # The checkpoint's names are from before transformers split the model into encoder and decoder.
            tensor.copy_(checkpoint.take(name.removeprefix("encoder.").replace("_seanet", ""), *tensor.shape))
        return model


def _read(path: Path) -> tuple[ProbedAudio, Tensor]:
    try:
        sound = probe_audio(path.read_bytes(), None, _MAX_SECONDS, never)
        return sound, torch.from_numpy(sound.decode(RATE, never))
    except TooLongError as error:
        raise SetupError(
            f"The recording {path} is over {_MAX_SECONDS} seconds long. Cut it to about 10."
        ) from error
    except (InvalidRequestError, OSError) as error:
        raise SetupError(
            f"The recording {path} cannot be read as sound. Use a wav, mp3, flac, ogg, m4a or webm file."
        ) from error


def _check(path: Path, samples: Tensor) -> None:
    """The thresholds are the authors'. Noise and clipping only make a worse voice, so they are allowed."""
    if len(samples) < _MIN_SECONDS * RATE:
        raise SetupError(
            f"The recording {path} is {math.floor(10 * len(samples) / RATE) / 10} seconds long, and a voice "
            f"needs {_MIN_SECONDS}. Record a whole sentence."
        )
    levels = samples.unfold(0, RATE // 20, RATE // 40).square().mean(1).sqrt()
    if (loud := levels.quantile(0.95)) < 0.008:
        raise SetupError(f"The recording {path} is silent, or nearly so. Record closer to the microphone.")
    if levels.quantile(0.2) > 0.45 * loud:
        logger.warning("The recording %s is noisy. One from a quieter place would give a better voice.", path)
    if samples.abs().max() > 0.995:
        logger.warning("The recording %s may be clipped. A softer one would give a better voice.", path)


def _sped_up(samples: Tensor, rate: int) -> Tensor:
    """1.5 times as fast at the same pitch. The authors' demo does this to every recording.

    Of each 225 ms it keeps 175, and crossfades the last 25 into the next piece. The last piece stays whole.
    """
    fade = rate // 40
    *pieces, last = samples.split(9 * fade)
    kept = torch.stack(pieces)[:, : 7 * fade]
    kept[1:, :fade] = torch.lerp(kept[:-1, -fade:], kept[1:, :fade], torch.arange(fade) / fade)
    return torch.cat((kept[:, :-fade].flatten(), kept[-1, -fade:], last))
