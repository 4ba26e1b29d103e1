import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import Qwen3OmniMoeCode2Wav

from benchmarks.qwen_models import RandomModel, speech_edition


def run_benchmark(name, *flags):
    command = [sys.executable, "-m", f"benchmarks.{name}", *flags]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_the_benchmark_speaks_from_the_weight_cache_and_leaves_no_files(tmp_path):
    printed = run_benchmark("qwen", "--model", "30B", "--tiny", "--folder", tmp_path)
    assert "for 3.98 s of speech" in printed
    assert not any(tmp_path.iterdir())


def test_the_vocoders_multiply_adds_are_those_that_torch_counts_in_the_reference():
    model = RandomModel(speech_edition("int4"), layers=1)
    config = transformers.AutoConfig.for_model(**model.config).code2wav_config
    with torch.device("meta"):
        reference = Qwen3OmniMoeCode2Wav(config)

    def counted(frames):
        with FlopCounterMode(display=False) as counter:
            x = torch.zeros(1, config.hidden_size, frames, device="meta")
            for layer in (*itertools.chain(*reference.upsample), *reference.decoder):
                x = layer(x)
        return counter.get_total_flops() // 2

    in_transformer = sum(x.numel() for x in reference.pre_transformer.parameters() if x.ndim == 2)
    assert model.multiply_adds() == counted(3) - counted(2) + in_transformer


@pytest.mark.slow
def test_the_talker_and_the_vocoder_are_timed_without_a_thinker(tmp_path):
    printed = run_benchmark("qwen_speech", "--tiny", "--rounds", "1", "--keep", tmp_path)
    assert "| talker, int4 |" in printed
    assert "| code2wav, float32 |" in printed
    assert "thinker." not in (tmp_path / "tiny-int4-all/model.safetensors.index.json").read_text()
