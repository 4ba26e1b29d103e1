"""A vocoder's sound for random codes, and how far two sounds differ."""

import torch

from tutti.v1.code2wav_pb2 import VocodeStart

# A thousandth of the speech's own amplitude, which the speech masks.
MAX_NOISE_DECIBELS = -60


@torch.inference_mode()
def sound(vocoder, count):
    spec, stream = vocoder.info.takes[0], vocoder.open(VocodeStart(voice=vocoder.info.voices[0]))
    codes = torch.randint(64, (count, spec.width), generator=torch.Generator().manual_seed(0))

    def chunks():
        yield from stream.push({spec.name: codes.int()})
        yield from stream.end_segment()

    return torch.cat([vocoder.decode([chunk.job])[0].cpu() for chunk in chunks()])


def noise_decibels(found, expected):
    """The level of the difference, beside that of the sound."""
    return float(20 * ((found - expected).norm() / expected.norm()).log10())
