"""The published Qwen models as folders without weights, and their memory plans."""

import json

from tests.support.qwen_sizes import PUBLISHED
from tutti.memory.card import GIB, Card
from tutti.memory.plan import plan_cards
from tutti.memory.sizing import size_stage
from tutti.settings import ComputeSettings, ModelSettings
from tutti.stage_plan import each_model, place_stages
from tutti_runtime.families.qwen_omni import tiny_configs

SMALL, LARGE, MOE = "Qwen2.5-Omni-3B", "Qwen2.5-Omni-7B", "Qwen3-Omni-30B-A3B-Instruct"
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
MAX_PIXELS = 12_845_056
# By the size that a card is sold as, about the GiB that a process finds on it.
CARDS = {16: 14.6, 24: 23.6, 48: 44.4, 64: 60.9, 80: 79.2}


def published_config(name):
    return tiny_configs.model_config(*PUBLISHED[name])


def published_files(name, **changes):
    preprocessor = tiny_configs.preprocessor_config(PUBLISHED[name][0]) | {"max_pixels": MAX_PIXELS}
    files = {"config.json": published_config(name) | changes, "preprocessor_config.json": preprocessor}
    return {file: json.dumps(content).encode() for file, content in files.items()}


def save_published(folder, name, **changes):
    (folder := folder / "-".join([name, *changes])).mkdir(exist_ok=True)
    for file, content in published_files(name, **changes).items():
        (folder / file).write_bytes(content)
    return str(folder)


def sized(*models, compute=None, overrides=None, **served):
    all_served = each_model(ModelSettings(asr_model="none", **served), models)
    return list(
        map(size_stage, place_stages(all_served, ComputeSettings(**compute or {}), overrides or {}).values())
    )


def card(size):
    return Card(int(CARDS.get(size, size) * GIB))


def planned(size, *models, **options):
    """The plan of each card."""
    return plan_cards(sized(*models, **options), card(size))


def lines(plan):
    return {line.stage.role: line for line in plan.allotments}
