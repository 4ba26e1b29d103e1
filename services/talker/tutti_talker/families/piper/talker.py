"""Piper's first half: text in, the waveform decoder's latent out, a phrase at a time."""

import functools
from collections.abc import Iterator

from tutti import seeds
from tutti.catalogue import Model
from tutti.settings import StageSettings
from tutti.tensors import Array
from tutti.v1.stage_pb2 import StageInfo
from tutti_runtime.backends import Backend
from tutti_runtime.families.piper.voice import LATENT, Voice, latent_spec, served_voices
from tutti_talker.families.piper.encoder import Encoded, Noise, PiperEncoder
from tutti_talker.families.piper.phonemes import check, id_edges, ids_of, phoneme_pieces, phonemize
from tutti_talker.families.piper.prosody import at_speed, draw_noise, with_pause
from tutti_talker.tts.phrase_talker import Job, PhraseTalker, Segment
from tutti_talker.tts.word_times import Timing

_SENTENCE_PAUSE_SECONDS = 0.3


class PiperTalker(PhraseTalker):
    name = "Piper"
    applied_sampling = ("temperature", "top_p")

    def __init__(self, model: Model, backend: Backend, settings: StageSettings) -> None:
        voices = served_voices(model, settings.voice)
        super().__init__(backend, {name: _language(voice) for voice in voices for name in voice.speakers})
        self._encoders: dict[str, PiperEncoder] = {}
        # In other precisions, the back end's convolutions are not known to beat ONNX Runtime's.
        in_int16 = backend.convolution_precision == "int16"
        for voice in voices:
            check(voice)
            encoder = PiperEncoder(voice, backend.threads, backend if in_int16 else None)
            self._encoders |= dict.fromkeys(voice.speakers, encoder)
            self.warm_up(voice.name)
        self.info = StageInfo(
            device="cpu",
            dtype="int16" if in_int16 else "float32",
            gives=[latent_spec(encoder.width for encoder in self._encoders.values())],
            voices=self._encoders,
            max_num_seqs=1,
        )

    def frame_rate(self, voice: str) -> float:
        own = self._encoders[voice].voice
        return own.sample_rate / own.samples_per_row

    def phonemize(self, voice: str, text: str) -> str:
        return "".join(phonemize(self._encoders[voice].voice, text))

    def synthesize(self, job: Job) -> Iterator[Segment]:
        encoder = self._encoders[job.voice]
        pieces = phoneme_pieces(encoder.voice, job.phrase.text)
        for number, piece in enumerate(pieces):
            noise = _noise(job, number)
            encoded = encoder.encode(ids_of(encoder.voice, piece), encoder.voice.speakers[job.voice], noise)
            durations = encoded.durations
            if job.phrase.ends_sentence and number == len(pieces) - 1:
                durations = with_pause(durations, round(_SENTENCE_PAUSE_SECONDS * self.frame_rate(job.voice)))
            durations = at_speed(durations, job.start.speed or 1)
            ends = durations.cumsum() / self.frame_rate(job.voice)
            timing = Timing(piece, ends[[edge - 1 for edge in id_edges(encoder.voice, piece)]], ends[-1])
            latent = functools.partial(_latent, encoder, encoded, durations, noise)
            yield Segment(int(durations.sum()), latent, timing)


def _language(voice: Voice) -> str:
    # Some American voices use espeak-ng's British phonemes, so the name tells the region.
    return "en-GB" if voice.name.startswith("en_GB") else voice.espeak_voice.partition("-")[0].lower()


def _latent(encoder: PiperEncoder, encoded: Encoded, durations: Array, noise: Noise) -> dict[str, Array]:
    return {LATENT: encoder.latent(encoded, durations, noise)}


def _noise(job: Job, piece: int) -> Noise:
    sampling = job.start.sampling
    return functools.partial(
        draw_noise,
        seeds.generator(sampling.seed, "talker", job.index, piece),
        sampling.temperature if sampling.HasField("temperature") else 1,
        sampling.top_p if sampling.HasField("top_p") else 1,
    )
