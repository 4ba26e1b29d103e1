"""What must hold for every registered family. A new one fails here until it has a tiny checkpoint."""

import functools
import itertools
import re

import pytest
import torch

from tests.support import golden, qwen_media, smolvlm
from tests.support.engines import LocalThinker, prompt_processor
from tests.support.mimi import tiny_mimi
from tests.support.qwen import KINDS, tiny
from tests.support.tiny import save_tiny
from tutti import catalogue, plugins
from tutti.settings import StageSettings
from tutti.v1.prompt_pb2 import Prompt
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE
from tutti_gateway.routing.compatibility import incompatibility

# Too large to load here. The tests in its own folders have its real weights.
KOKORO = "style_text_to_speech_2"
THINKERS = plugins.names("families.thinker")
MEDIA = {MODALITY_IMAGE: qwen_media.picture(), MODALITY_AUDIO: qwen_media.sound(0, 0.5)}


def families_of(role):
    return [name for name in plugins.names(f"families.{role}") if name != KOKORO]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp("model")
        if family in KINDS:
            return tiny(family)
        if family in smolvlm.KINDS:
            return smolvlm.tiny(family)
        if family == "minimind-o":
            return golden.save_as_published(folder, "moe")
        save_tiny(folder, family)
        return folder

    return save


@pytest.fixture(scope="module")
def infos(folder_of, tmp_path_factory):
    """What each family's stages describe, once they have loaded and warmed up in bfloat16.

    A load accounts for every weight of the checkpoint. The frozen encoders' folder is empty.
    """
    found, empty = {}, str(tmp_path_factory.mktemp("empty"))
    parts = {"asr_model": "none", "audio_encoder": empty, "vision_encoder": empty}
    for model in (str(folder_of(family)) for family in THINKERS):
        settings = StageSettings(
            model=model, codec_model=str(tiny_mimi()), device="cpu", dtype="bfloat16", threads=1, **parts
        )
        for role, family in catalogue.resolve(model).families().items():
            if (role, family) not in found:
                stage = plugins.load("stages", role, "stage")(settings)
                stage.prepare()
                found[role, family] = stage.info
    return found


@pytest.mark.parametrize("role", ["thinker", "talker", "code2wav"])
def test_every_family_starts_in_bfloat16_without_its_frozen_encoders(infos, role):
    assert {family for kind, family in infos if kind == role} == set(families_of(role))


@pytest.mark.parametrize(("sender", "receiver"), [("thinker", "talker"), ("talker", "code2wav")])
def test_a_stage_fits_its_own_family_and_is_refused_by_every_other(infos, sender, receiver):
    for first, second in itertools.product(*map(families_of, (sender, receiver))):
        lends_a_voice = (receiver, second) == ("talker", "piper")
        problem = incompatibility(infos[sender, first], infos[receiver, second])
        assert bool(problem) == (first != second and not lends_a_voice), (first, second, problem)


@pytest.mark.parametrize("family", [*KINDS, "minimind-o", "smolvlm"])
async def test_encoders_stored_in_float32_feed_a_bfloat16_model(folder_of, infos, family, tmp_path):
    if family == "minimind-o":
        golden.save_sensevoice(tmp_path), golden.save_siglip(tmp_path)
    served = StageSettings(audio_encoder=str(tmp_path), vision_encoder=str(tmp_path))
    kinds = [kind for kind in MEDIA if kind in infos["thinker", family].inputs]
    parts = [{"media": {"modality": kind, "data": MEDIA[kind]}} for kind in kinds]
    logits = []
    for dtype in ("bfloat16", "float32"):
        thinker = LocalThinker(folder_of(family), served=served, dtype=dtype)
        rows = (
            await prompt_processor(thinker).process(Prompt(messages=[{"role": "user", "parts": parts}]))
        ).rows
        assert len(rows.media) == len(kinds) > 0
        logits.append(thinker.answer(rows, max_tokens=1).logits[0].float())
    assert torch.cosine_similarity(*logits, dim=0) > 0.98


def test_no_other_thinker_has_encoders_of_its_own(infos):
    seeing = {family for family in THINKERS if set(MEDIA) & set(infos["thinker", family].inputs)}
    assert seeing == {*KINDS, *smolvlm.KINDS, "minimind-o"}


@pytest.mark.parametrize("family", [*KINDS, "minimind-o", *smolvlm.KINDS])
def test_a_grammar_holds_with_every_published_tokenizer_layout(folder_of, family):
    thinker, pattern = LocalThinker(folder_of(family)), "Grüße [0-9]{3}"
    form = {"output_format": {"regex": pattern}, "verbatim": True}
    assert re.fullmatch(pattern, thinker.answer([40, 41], form=form, temperature=1).text)
