import numpy as np
import torch

from tests.gateway.api.realtime.client import speech
from tutti_gateway.api.realtime.audio.formats import Resampler
from tutti_gateway.api.realtime.audio.voice_activity import VoiceActivity


def test_in_pieces_of_any_size_it_gives_the_probabilities_of_sileros_own_code():
    threads = torch.get_num_threads()
    from silero_vad import load_silero_vad  # Importing it sets torch to one thread.

    torch.set_num_threads(threads)
    pcm = bytes(24_000) + speech("Is anybody there?") + bytes(24_000)
    activity = VoiceActivity()
    found = [
        chance for at in range(0, len(pcm), 1_234) for chance in activity.probabilities(pcm[at : at + 1_234])
    ]
    samples = np.frombuffer(Resampler(24_000, 16_000).convert(pcm), "<i2") / np.float32(32768)
    windows = torch.from_numpy(samples[: 512 * len(found)]).split(512)
    reference = load_silero_vad()
    np.testing.assert_allclose(found, [reference(window, 16_000).item() for window in windows], atol=1e-3)
    assert max(found) > 0.9 > 0.1 > max(found[0], found[-1])
