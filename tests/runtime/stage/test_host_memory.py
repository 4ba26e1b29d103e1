"""On a CPU that is too small, the thinker and `tutti doctor` name flags that fit."""

import pytest

from tests.support.plans import MOE, save_published
from tutti.cli import main
from tutti.memory import host_memory
from tutti.settings import ComputeSettings, ModelSettings
from tutti.stage_plan import plan_stages
from tutti_runtime.backends import Backend
from tutti_runtime.stage.memory import fit_to_device
from tutti_runtime.tiny.quantized import LAYOUTS


@pytest.mark.parametrize(
    ("gibibytes", "quantization", "advice"),
    [
        (23.5, "auto", "Add --quantization int4."),
        (23.5, "int4", None),
        (20, "int4", "Add --text-only."),
        (16, "int4", "Choose a smaller model."),
    ],
)
def test_the_advice_counts_the_talker(tmp_path, monkeypatch, caplog, capsys, gibibytes, quantization, advice):
    monkeypatch.setattr(host_memory, "total_bytes", lambda: int(gibibytes * 2**30))
    model = save_published(tmp_path, MOE, quantization_config=LAYOUTS["w4a16"].config)
    compute = ComputeSettings(quantization=quantization)
    settings = plan_stages(ModelSettings(model=model), compute, {})["thinker"]
    fit_to_device("thinker", settings, Backend("cpu", settings))
    logged = caplog.text
    main(["doctor", model, "--device", "torch:cpu", "--quantization", quantization])
    for text in (logged, " ".join(capsys.readouterr().out.split())):
        assert advice in text if advice else "weights take" not in text
