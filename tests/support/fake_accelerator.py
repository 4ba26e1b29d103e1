"""A card that is really the CPU, and whose memory is whatever a test says."""

import collections
from unittest import mock

import torch

from tutti.settings import StageSettings
from tutti_runtime.backends.accelerator import Accelerator


class Memory:
    """The part of `torch.cuda` that a budget uses."""

    def __init__(self, total, held, by_others, peak):
        self.total, self.held, self.by_others, self.peak = total, held, by_others, peak
        self.calls = collections.Counter()

    def mem_get_info(self, device):
        return self.total - self.held - self.by_others, self.total

    def memory_reserved(self, device):
        return self.held

    memory_allocated = memory_reserved

    def max_memory_allocated(self, device):
        return self.held + self.peak

    def __getattr__(self, name):
        assert hasattr(torch.cuda, name)
        return lambda *_: self.calls.update([name])


class Card(Accelerator):
    device_type, requirements, pins_memory = "cpu", "a card", False

    def __init__(self, total=1 << 30, held=0, by_others=0, peak=0, name="card", **settings):
        with mock.patch("torch.get_device_module", return_value=Memory(total, held, by_others, peak)):
            super().__init__(name, StageSettings(**settings))

    @classmethod
    def device_count(cls):
        return 2
