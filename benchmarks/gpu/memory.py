"""The memory plan of Qwen2.5-Omni against what each stage really takes."""

import torch

from benchmarks.gpu.chain import FAMILIES
from tests.support.fake_accelerator import Card
from tutti.catalogue import Model
from tutti.memory.plan import plan_card
from tutti.memory.sizing import SizedStage
from tutti.settings import StageSettings
from tutti_runtime.engine.cache_sizing import size_cache
from tutti_runtime.engine.core import max_sequences
from tutti_runtime.families.qwen_omni.footprints import qwen2_5_omni

ROLES = "thinker", "talker", "code2wav"
# Beyond this, the plan would accept a card on which the stage then runs out of memory.
_MAX_RATIO, _SLACK_BYTES = 1.1, 128 << 20


def stage_memory(bench, folder, role):
    model, settings = Model(str(folder), "qwen2_5_omni"), StageSettings(device="cuda:0")
    if bench.device == "cpu":
        backend = Card(total=80 << 30, threads=1, max_model_len=512, max_num_batched_tokens=64)
    else:
        backend = bench.backend("float32" if role == "code2wav" else "auto")
    stage = SizedStage(
        role, settings, False, model.checkpoint, "qwen2_5_omni", qwen2_5_omni(role, model.files())
    )
    card = backend.as_card()
    line = plan_card([stage], "0", card).allotment(stage)
    planned = {"weights": line.weights, "pictures": line.pictures, "working": line.working}
    used = _measure(model, role, backend, bench)
    free, total = backend.module.mem_get_info(backend.device)
    planned["driver"], used["driver"] = card.process_bytes, total - free - backend.memory_use()[0]
    text = ", ".join(
        f"{name} {used[name] / 2**30:.2f} of {size / 2**30:.2f}" for name, size in planned.items()
    )
    # The driver's figure includes any other program on the card, so it is only shown.
    over = [x for x in planned if x != "driver" and used[x] > _MAX_RATIO * planned[x] + _SLACK_BYTES]
    assert bench.tiny or not over, text
    return text


def _measure(model, role, backend, bench):
    (thinker, talker, vocoder), before = FAMILIES[model.model_type], bench.allocated()
    if role == "thinker":
        network = thinker(model.files(), backend, StageSettings())
    elif role == "talker":
        network = talker.network_type(model, backend)
    else:
        network = vocoder(model, backend, StageSettings())
    used = {"weights": bench.allocated() - before, "pictures": backend._working_bytes}
    if role == "code2wav":
        return used | {"working": _vocoder_bytes(network, backend, bench)}
    rows = backend.settings.max_num_batched_tokens or backend.step_tokens
    size_cache(network, backend, max_sequences(backend), rows)
    return used | {"working": backend._working_bytes - used["pictures"]}


@torch.inference_mode()
def _vocoder_bytes(vocoder, backend, bench):
    """What its largest batches add, with their graphs' own pool."""
    backend.release_spare_memory()
    before, _ = backend.memory_use()
    for job in vocoder.warm_up_jobs(every_shape=not bench.tiny):
        vocoder.decode([job] * backend.vocoder_batch)
    return backend.memory_use()[0] - before
