import functools
import random

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tutti import seeds
from tutti.sampling import with_defaults
from tutti.settings import ComputeSettings
from tutti.v1.stage_pb2 import Sampling
from tutti_runtime.backends import select_backend
from tutti_runtime.backends.cpu.sampling import choose
from tutti_runtime.engine.device_sampler import sample_on_device
from tutti_runtime.engine.sample_spec import Noise, RaceNoise
from tutti_runtime.engine.sampler import NEUTRAL, OVERFLOWED, SampleSpec, sample


@pytest.fixture(params=["numpy", "kernel"])
def cpu_chooser(request):
    return choose if request.param == "numpy" else select_backend(ComputeSettings(device="cpu")).chooser()


def spec(position=0, repeated=None, chosen=None, banned=(), allowed=None, **settings):
    noise = functools.partial(seeds.generator, 7, "thinker", position)
    bits = None if allowed is None else np.packbits(allowed, bitorder="little")
    sampling = with_defaults(Sampling(**settings), NEUTRAL)
    return SampleSpec(sampling, noise, repeated or {}, chosen or {}, banned, bits)


def logits_of(width, spread=2.0):
    return torch.randn(1, width, generator=torch.Generator().manual_seed(1)) * spread


@pytest.mark.parametrize(
    ("width", "spread", "temperature", "top_k", "top_p"),
    [(30, 1, 1, 0, 1), (30, 1, 0.5, 5, 1), (30, 1, 1.5, 0, 0.7), (30, 1, 1, 8, 0.6), (600, 0.2, 1, 0, 0.8)],
)
def test_samples_follow_the_distribution_that_transformers_samples(width, spread, temperature, top_k, top_p):
    logits, count = logits_of(width, spread), 8000
    scores = TemperatureLogitsWarper(float(temperature))(None, logits)
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or width)(None, scores))
    expected = scores.softmax(-1)[0]
    specs = [spec(i, temperature=temperature, top_k=top_k, top_p=top_p) for i in range(count)]
    seen = torch.tensor(sample(logits.expand(count, -1), specs)).bincount(minlength=width) / count
    assert torch.equal(seen > 0, expected > 0)
    assert ((seen - expected).abs() <= 4.5 * (expected / count).sqrt()).all()


@pytest.mark.parametrize("chooser", [None, choose])
def test_a_mask_then_min_p_then_top_p_keep_what_transformers_keeps(chooser):
    logits = logits_of(30, 1)
    allowed = np.arange(30) != logits.argmax().item()
    scores = TemperatureLogitsWarper(0.7)(None, logits.masked_fill(torch.from_numpy(~allowed), -torch.inf))
    kept = TopPLogitsWarper(0.9)(None, MinPLogitsWarper(0.1)(None, scores))[0].isfinite()
    specs = [spec(i, allowed=allowed, temperature=0.7, min_p=0.1, top_p=0.9) for i in range(500)]
    assert set(sample(logits.expand(500, -1), specs, chooser)) == set(kept.nonzero()[:, 0].tolist())


@pytest.mark.parametrize(("top_k", "top_p"), [(12, 0.8), (50, 0.8), (12, 0.0)])
def test_samples_on_the_device_follow_it_too(top_k, top_p):
    logits, count = logits_of(30, 1), 8000
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, logits)).softmax(-1)[0]
    noise = torch.from_numpy(RaceNoise(30, count).of(spec()))
    ids = sample_on_device(logits.expand(count, -1), top_k, torch.full((count, 1), top_p), noise)
    seen = ids.bincount(minlength=30) / count
    assert torch.equal(seen > 0, expected > 0)
    assert ((seen - expected).abs() <= 4.5 * (expected / count).sqrt()).all()


def test_a_row_samples_the_same_whatever_its_neighbours_ask():
    kinds = [
        {},
        {"top_k": 3},
        {"top_p": 0.9},
        {"temperature": 0},
        {"top_k": 900, "top_p": 0.99},
        {"top_p": 0},
    ]
    specs = [spec(i, **kinds[i % len(kinds)]) for i in range(60)]
    logits = logits_of(1000)
    assert sample(logits.expand(60, -1), specs) == [sample(logits, [one])[0] for one in specs]


@pytest.mark.parametrize(("width", "spread"), [(7, 1), (1000, 0.1), (1000, 3), (50_000, 3), (50_000, 30)])
def test_the_cpus_own_chooser_samples_the_same(cpu_chooser, width, spread):
    pick = random.Random(width).choice
    options = {
        "temperature": (0, 1e-4, 0.5, 1, 2),
        "top_k": (0, 0, 1, 5, 900),
        "top_p": (0, 0.5, 0.9, 1),
        "repetition_penalty": (1, 3),
        "frequency_penalty": (0, -2, 2),
        "min_p": (0, 0, 0.05, 1),
        "logit_bias": ({}, {1: 4, 2: -100}),
    }
    logits = torch.randn(100, width, generator=torch.Generator().manual_seed(1)) * spread
    logits[0, 3], logits[1, 3], logits[2] = torch.nan, torch.inf, -torch.inf
    specs = []
    for position, best in enumerate(logits.topk(4).indices.tolist()):
        settings = {name: pick(values) for name, values in options.items()}
        settings["allowed"] = pick((None, np.arange(width) != best[0], np.arange(width) < 5))
        specs.append(spec(position, {best[0]: 1}, {best[1]: 2}, pick(((), best[2:])), **settings))
    expected = sample(logits[3:], specs[3:])
    assert sample(logits, specs, cpu_chooser) == [OVERFLOWED] * 3 + expected


def test_equal_logits_give_the_first_id_and_share_a_place_in_top_k(cpu_chooser):
    logits = torch.tensor([0.0] * 17 + [1, 1, 0, 1, 2, 0, 2]).expand(200, -1)
    assert sample(logits[:1], [spec(temperature=0)], cpu_chooser) == [21]
    for top_p, kept in [(0.9, {17, 18, 20, 21, 23}), (0.8, {21, 23})]:
        assert set(sample(logits, [spec(i, top_k=3, top_p=top_p) for i in range(200)], cpu_chooser)) == kept


def test_noise_that_is_made_ahead_is_the_same():
    specs = [SampleSpec(NEUTRAL, Noise(seed, "thinker", step)) for step in range(20) for seed in (1, 2)]
    ahead = RaceNoise(100, steps_at_once=8)
    assert all(np.array_equal(ahead.of(x), RaceNoise(100).of(x)) for x in specs)


def test_rounding_in_the_logits_changes_no_sample():
    logits, specs = logits_of(50_000).expand(200, -1), [spec(i) for i in range(200)]
    rounding = 1e-5 * torch.randn(logits.shape, generator=torch.Generator().manual_seed(2))
    assert sample(logits, specs) == sample(logits + rounding, specs)


@pytest.mark.parametrize(
    ("logits", "options", "winner"),
    [
        ([2.0, 1.5], {"repetition_penalty": 1.2, "repeated": {0: 1}}, 0),
        ([2.0, 1.5], {"repetition_penalty": 1.2, "repeated": {0: 2}}, 1),
        ([-1.0, -1.1], {"repetition_penalty": 1.2, "repeated": {0: 1}}, 1),
        ([2.0, 1.5], {"presence_penalty": 0.4, "chosen": {0: 3}}, 0),
        ([2.0, 1.5], {"presence_penalty": 0.6, "chosen": {0: 3}}, 1),
        ([2.0, 1.5], {"frequency_penalty": 0.2, "chosen": {0: 2}}, 0),
        ([2.0, 1.5], {"frequency_penalty": 0.2, "chosen": {0: 3}}, 1),
        ([2.0, 1.5], {"banned": [0]}, 1),
        ([2.0, 1.5], {"logit_bias": {1: 0.4}}, 0),
        ([2.0, 1.5], {"logit_bias": {0: -0.2, 1: 0.4}}, 1),
        ([2.0, 1.5], {"logit_bias": {0: 100}, "allowed": [False, True]}, 1),
    ],
)
def test_penalties(logits, options, winner):
    rows = torch.tensor([logits, logits])
    assert sample(rows, [spec(temperature=0), spec(temperature=0, **options)]) == [0, winner]
    assert torch.equal(rows[0], rows[1])
