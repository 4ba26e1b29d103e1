"""The CPU's one-call decode step gives the bits of the general step."""

import pytest
import torch

from tests.support.engines import LocalThinker
from tests.support.tiny import random_prompt, save_tiny
from tutti_runtime.engine.core import Engine
from tutti_runtime.engine.sample_spec import Noise, SampleSpec
from tutti_runtime.engine.sampler import NEUTRAL
from tutti_thinker.families.dense import DenseThinker


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_it_equals_the_general_step_in_a_batch_and_at_late_positions(tmp_path, dtype):
    save_tiny(tmp_path, "qwen3", max_position_embeddings=600).to(dtype).save_pretrained(tmp_path)
    thinker, results = LocalThinker(tmp_path), []
    assert thinker.engine._runner._text
    for _ in range(2):
        replies = (
            thinker.reply(random_prompt(n, n), max_tokens=20, temperature=1, seed=n) for n in (1, 250, 530)
        )
        results.append([(x.tokens, torch.stack(x.logits).tolist()) for x in thinker.run(*replies)])
        thinker.new_engine()
        thinker.engine._runner._text = None
    assert results[0] == results[1]


def test_an_id_outside_the_table_is_an_error_and_no_crash(tmp_path):
    save_tiny(tmp_path)
    with pytest.raises(IndexError, match="211 rows"):
        LocalThinker(tmp_path).answer([211])


def test_a_family_with_a_head_of_its_own_is_not_bypassed(tmp_path):
    class Contrary(DenseThinker):
        def head(self, hidden):
            return -super().head(hidden)

    save_tiny(tmp_path)
    thinker = LocalThinker(tmp_path)
    plain = thinker.answer([5], max_tokens=1)
    thinker.family.__class__ = Contrary
    thinker.engine = Engine(thinker.family, thinker.backend)
    assert torch.equal(thinker.answer([5], max_tokens=1).logits[0], -plain.logits[0])


def test_a_large_batch_does_not_make_its_noise_many_times(tmp_path):
    class Counted(Noise):
        def __call__(self):
            made.append(self)
            return super().__call__()

        def after(self, steps):
            return Counted(self.seed, self.stage, self.step + steps)

    save_tiny(tmp_path)
    runner, made = LocalThinker(tmp_path, max_num_seqs=256).engine._runner._text, []
    for step in range(8):
        for row in range(256):
            runner.sample(row, [SampleSpec(NEUTRAL, Counted(row, "thinker", step))])
    assert 8 * 256 <= len(made) < 2 * 8 * 256
