"""How the published models divide cards of the usual sizes."""

import re
from dataclasses import replace

import pytest

from tests.support.golden import MINIMIND
from tests.support.plans import (
    AWQ,
    CARDS,
    LARGE,
    MAX_PIXELS,
    MOE,
    SMALL,
    card,
    lines,
    planned,
    published_config,
    sized,
)
from tutti.memory.advice import refusal, remedies
from tutti.memory.card import GIB
from tutti.memory.plan import plan_cards


def assert_adds_up(plan):
    used = sum(line.total for line in plan.allotments) + plan.processes * plan.card.process_bytes
    assert not plan.shortfall and used <= plan.card.usable_bytes
    assert all(line.tokens >= 2048 for line in plan.allotments if line.stage.has_cache)


@pytest.mark.parametrize("size", CARDS)
@pytest.mark.parametrize(
    ("name", "changes", "options", "smallest"),
    [
        (SMALL, {}, {}, 16),
        (LARGE, {}, {}, 24),
        (LARGE, {"quantization_config": AWQ}, {}, 16),
        (MOE, {}, {}, 80),
        (MOE, {}, {"text_only": True, "compute": {"quantization": "int4"}}, 24),
        (MOE, {"quantization_config": AWQ}, {}, 48),
    ],
)
def test_the_smallest_card_that_a_model_fits(published, size, name, changes, options, smallest):
    (plan,) = planned(size, published(name, **changes), **options)
    assert bool(plan.shortfall) == (size < smallest)
    if not plan.shortfall:
        assert_adds_up(plan)


@pytest.mark.parametrize(
    ("name", "size", "context"), [(SMALL, 16, 16384), (LARGE, 24, 8192), (MOE, 80, 32768)]
)
def test_a_tight_card_gets_smaller_pictures_and_still_a_useful_context(published, name, size, context):
    stages = lines(planned(size, published(name))[0])
    assert 800_000 < stages["thinker"].lowered["max_input_pixels"] < MAX_PIXELS
    assert stages["thinker"].tokens == stages["talker"].tokens >= context


def test_a_roomy_card_lowers_nothing_and_keeps_room_for_the_image_model(published):
    (plan,) = planned(48, published(LARGE))
    assert not any(line.lowered for line in plan.allotments)
    assert list(lines(plan)) == ["thinker", "talker", "code2wav", "diffusion"]
    (tight,) = planned(24, published(SMALL))
    assert [stage.role for stage in tight.left_out] == ["diffusion"]


def test_the_default_image_model_does_not_cut_a_long_context(published):
    own = published_config(MOE)["thinker_config"]
    longer = own | {"text_config": own["text_config"] | {"max_position_embeddings": 65536}}
    (plan,) = planned(48, published(MOE, thinker_config=longer), compute={"quantization": "int4"})
    assert lines(plan)["thinker"].tokens >= 65536


def test_large_steps_are_given_up_before_large_pictures(published):
    stages = sized(published(LARGE), text_only=True)
    (plan,) = plan_cards(stages, replace(card(26), step_tokens=8192))
    assert lines(plan)["thinker"].lowered == {"max_num_batched_tokens": 2048}


def test_the_tightest_plan_survives_weights_that_take_half_a_percent_more(published):
    stages = sized(published(LARGE))
    plans = (plan_cards(stages, card(size / 50))[0] for size in range(1100, 1200))
    plan = next(plan for plan in plans if not plan.shortfall)
    for line in (lines(plan)["thinker"], lines(plan)["talker"]):
        step = 2 * 256 * line.stage.footprint.step_values * 2
        assert line.total - 1.005 * line.weights - line.pictures - step >= 2048 * line.token_bytes


def test_a_vision_model_in_a_folder_is_sized_from_its_config(published, tmp_path):
    (plan,) = planned(80, published(SMALL), vision_model=published(LARGE))
    assert lines(plan)["vision"].weights / GIB == pytest.approx(16.64, rel=0.01)
    assert_adds_up(plan)
    (empty := tmp_path / "empty").mkdir()
    assert lines(planned(80, published(SMALL), vision_model=str(empty))[0])["vision"].weights < 2 * GIB


def test_a_vision_model_gets_room_without_being_fetched(published):
    (plan,) = planned(24, published(SMALL), vision_model="no-such/model")
    assert 1 < lines(plan)["vision"].weights / GIB < 2
    assert_adds_up(plan)


def test_what_the_user_gave_is_never_lowered(published):
    compute = {"max_model_len": 4096, "max_num_batched_tokens": 2048}
    (plan,) = planned(15.7, published(SMALL), max_input_pixels=MAX_PIXELS // 2, compute=compute)
    thinker = lines(plan)["thinker"]
    assert not {"max_input_pixels", "max_num_batched_tokens"} & thinker.lowered.keys()
    assert thinker.pictures > 1.4 * GIB and thinker.tokens >= 4096
    assert_adds_up(plan)
    assert planned(24, published(LARGE), max_input_pixels=MAX_PIXELS)[0].shortfall


def test_a_share_that_was_given_is_a_limit(published):
    (plan,) = planned(80, published(LARGE), compute={"gpu_memory_utilization": 0.4})
    assert sum(line.total for line in plan.allotments) == pytest.approx(0.4 * plan.card.total_bytes, rel=1e-3)
    assert planned(80, published(LARGE), compute={"gpu_memory_utilization": 0.2})[0].shortfall


def test_a_stage_keeps_its_own_share_and_the_others_divide_the_rest(published):
    own = {"talker": {"gpu_memory_utilization": 0.3}, "code2wav": {"gpu_memory_utilization": 0.001}}
    (plan,) = planned(80, published(LARGE), overrides=own, image_model="none")
    assert [plan.share(x.stage) for x in plan.allotments] == pytest.approx([0.599, 0.3, 0.001], abs=1e-3)
    assert not plan.shortfall


def test_a_split_thinker_has_a_share_for_each_card(published):
    first, second = planned(48, published(MOE), compute={"device": "cuda:0,cuda:1"}, image_model="none")
    assert (list(lines(first)), list(lines(second))) == (["thinker"], ["thinker", "talker", "code2wav"])
    halves = [lines(plan)["thinker"] for plan in (first, second)]
    assert sum(half.weights for half in halves) / GIB == pytest.approx(59.08, rel=0.01)
    assert halves[0].pictures and not halves[1].pictures
    assert first.share(halves[0].stage) > second.share(halves[1].stage)
    assert_adds_up(first), assert_adds_up(second)


def test_tensor_parallelism_spreads_a_thinker_over_the_next_cards(published):
    plans = planned(24, published(MOE), compute={"engine": "vllm", "tensor_parallel_size": 4}, text_only=True)
    assert [(plan.index, plan.shortfall) for plan in plans] == [(x, 0) for x in "0123"]


def test_so_does_pipeline_parallelism(published):
    compute = {"engine": "vllm", "engine_args": '{"pipeline_parallel_size": 2}'}
    plans = planned(48, published(MOE), compute=compute, text_only=True)
    assert [(plan.index, plan.shortfall) for plan in plans] == [("0", 0), ("1", 0)]


def test_several_models_share_a_card_and_a_fixed_share_is_kept(published):
    (plan,) = planned(80, published(SMALL), published(LARGE), str(MINIMIND), image_model="none")
    fixed = sum(plan.share(line.stage) for line in plan.allotments if not line.stage.footprint)
    assert fixed == pytest.approx(0.3)
    assert sum(line.total for line in plan.allotments if line.stage.footprint) < 0.601 * plan.card.total_bytes
    assert len({line.tokens for line in plan.allotments if line.stage.has_cache}) == 1


def advice(size, model, can_run=lambda quantization: True, **options):
    return "\n".join(remedies(sized(model, **options), card(size), "cuda", can_run))


def test_advice_has_only_what_would_fit(published):
    found = advice(64, published(MOE))
    assert "--quantization int4" in found and "edition in 4 bits" in found and "2 such cards" in found
    assert "--text-only" not in advice(48, published(MOE))
    assert "--text-only" in advice(64.0001, published(MOE))
    assert "4 bits (AWQ or GPTQ), together with --text-only" in advice(24, published(MOE))


def test_advice_pairs_4_bits_with_more_cards_where_that_saves_cards(published):
    found = advice(16, published(MOE))
    plain, paired = (int(re.search(rf"(?m)^{x}(\d) such cards", found)[1]) for x in ("", ".*int4.* with "))
    assert paired < plain
    assert "together with" not in advice(64, published(MOE))


def test_advice_names_the_flag_that_is_in_the_way(published):
    assert "no --max-model-len" in advice(24, published(LARGE), compute={"max_model_len": 32768})
    assert "no --dtype float32" in advice(24, published(LARGE), compute={"dtype": "float32"})
    assert "no --gpu-memory-utilization" in advice(
        24, published(LARGE), compute={"gpu_memory_utilization": 0.9}
    )


def test_advice_names_no_edition_that_the_device_refuses(published):
    found = advice(16, published(LARGE), lambda quantization: quantization.format == "modelslim")
    assert "4 bits" not in found and "int4" not in found


def test_advice_keeps_a_large_batch_for_the_thinker(published):
    assert "--code2wav-max-num-seqs 4" in advice(24, published(SMALL), compute={"max_num_seqs": 128})


def test_advice_gives_vllm_a_number_of_cards_that_it_can_use(published):
    found = advice(31.4, published(MOE), compute={"engine": "vllm"})
    assert "4 such cards: --device cuda:0,cuda:1,cuda:2,cuda:3 --thinker-tensor-parallel-size 4" in found


def test_a_model_that_nothing_helps_is_told_so(published):
    stages, (plan,) = sized(published(MOE)), planned(2, published(MOE))
    assert "Choose a smaller model" in refusal(stages, plan, "cuda", lambda quantization: True)


def test_advice_gives_vllm_no_number_of_cards_that_its_heads_forbid(published):
    assert "size 8" not in advice(7.6, published(LARGE), compute={"engine": "vllm"})


def test_advice_names_a_cache_size_that_is_in_the_way(published):
    given = {"kv_cache_memory_bytes": 8 * GIB}
    assert "no --kv-cache-memory-bytes" in advice(24, published(LARGE), compute=given)


@pytest.mark.parametrize(("flags", "is_rounded"), [({}, True), ({"device": "torch:cpu"}, False)])
def test_on_a_cpu_int4_also_halves_heads_and_encoders(published, flags, is_rounded):
    stages = sized(published(MOE), compute={"quantization": "int4", **flags}, image_model="none")
    measured = 19.9 * GIB  # Of a server on random weights.
    assert (sum(x.host_weight_bytes for x in stages) == pytest.approx(measured, rel=0.04)) == is_rounded
