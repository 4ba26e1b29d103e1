import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.support import golden, qwen_media
from tests.support.engines import LocalThinker, prompt_processor
from tests.support.golden import CASES, DATA, INPUTS, VARIANTS, recorded
from tutti.errors import SetupError
from tutti.settings import ModelSettings
from tutti.v1.prompt_pb2 import Prompt
from tutti.v1.thinker_pb2 import FrameRequest
from tutti_runtime.families.minimind_o.config import BRIDGE
from tutti_runtime.stage.frames import from_wire
from tutti_thinker.media.picture import read_picture
from tutti_thinker.prompt.layout import Features, MediaItem, lay_out

SOUND, PICTURE = qwen_media.sound(0, 0.83), qwen_media.picture()
QUESTION = Prompt(
    messages=[
        {
            "role": "user",
            "parts": [
                {"text": "a"},
                {"media": {"modality": "MODALITY_AUDIO", "data": SOUND}},
                {"media": {"modality": "MODALITY_IMAGE", "data": PICTURE}},
            ],
        }
    ]
)


def rows_for(family, ids):
    """The reference run passed stored features straight to the projectors."""
    audio = Features(b"audio", family.project_sound(INPUTS["audio_features"])[:, None])
    visual = Features(b"visual", family.project_sight(INPUTS["image_features"])[:, None], (1, 2, 2))
    slots = [
        {16: -1, 12: -2}.get(i, i)
        for i, before in zip(ids, [0, *ids], strict=False)
        if i != before or i not in (12, 16)
    ]
    return lay_out(slots, [MediaItem(audio=audio), MediaItem(visual=visual)], family.timeline)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_recorded_cases_in_one_batch(variant):
    thinker, replies = LocalThinker(DATA / variant), {}
    for name, case in CASES[variant].items():
        rows = rows_for(thinker.family, case["prompt_ids"])
        assert rows.ids == case["prompt_ids"]
        options = {"max_tokens": case["max_new_tokens"], "resume": case.get("forced_text", ())}
        replies[name] = thinker.reply(rows, frames=FrameRequest(tensors=[BRIDGE]), **options)
        replies[name].grant(len(recorded(variant, name)["bridge"]))
    thinker.run(*replies.values())
    for name, reply in replies.items():
        case, expected = CASES[variant][name], recorded(variant, name)
        forced = case.get("forced_text", [])
        assert forced + reply.tokens == case["text_ids"]
        logits = torch.stack(reply.logits)[: 16 - len(forced), ::50]
        torch.testing.assert_close(
            logits, expected["text_logits"][len(forced) :][: len(logits)], atol=1e-4, rtol=0
        )
        states = torch.cat([from_wire(frame.tensors[BRIDGE]) for frame in reply.messages("frame")])
        torch.testing.assert_close(states[: len(expected["bridge"])], expected["bridge"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_authors_bare_weights_in_their_own_tree(tmp_path, variant):
    (tmp_path / "model").mkdir(), (tmp_path / "out").mkdir()
    folder = golden.save_as_published(tmp_path / "model", variant)
    path = (folder / "pytorch_model.bin").rename(tmp_path / "out" / "sft_omni_768.pth")
    thinker, case = LocalThinker(path), CASES[variant]["text"]
    reply = thinker.answer(case["prompt_ids"], frames=FrameRequest(tensors=[BRIDGE]))
    assert reply.tokens == case["text_ids"]
    assert reply.text
    states = from_wire(reply.messages("frame")[0].tensors[BRIDGE])
    torch.testing.assert_close(states, recorded(variant, "text")["bridge"][: len(states)], atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return golden.save_as_published(tmp_path_factory.mktemp("model"), "dense")


@pytest.mark.parametrize(
    ("prefix", "dtype", "tolerance"), [("vision_model.", "float32", 1e-3), ("", "bfloat16", 0.2)]
)
async def test_the_encoders_load_on_first_use_and_in_the_models_dtype(
    published, tmp_path, prefix, dtype, tolerance
):
    served = ModelSettings(audio_encoder=str(tmp_path), vision_encoder=str(tmp_path))
    thinker = LocalThinker(published, served=served, dtype=dtype)
    processor, family = prompt_processor(thinker), thinker.family
    assert thinker.answer([5, 6], max_tokens=1).tokens
    with pytest.raises(SetupError, match="--audio-encoder"):
        await processor.process(QUESTION)
    golden.save_sensevoice(tmp_path)
    siglip = golden.save_siglip(tmp_path, prefix)
    rows = (await processor.process(QUESTION)).rows
    assert rows.ids[7:27] == [*[16] * 14, 234, 234, *[12] * 4]
    (_, audio), (_, visual) = rows.media
    audio_features = family.project_sound(load_file(DATA / "sensevoice.safetensors")["features"])
    torch.testing.assert_close(audio[:, 0], audio_features, atol=tolerance, rtol=0)
    pixels = (
        torch.tensor(np.array(read_picture(PICTURE).resize((16, 16), Image.Resampling.BILINEAR))) / 127.5 - 1
    )
    image_features = family.project_sight(siglip(pixels.permute(2, 0, 1)[None]).last_hidden_state[0].detach())
    torch.testing.assert_close(visual[:, 0], image_features, atol=tolerance, rtol=0)
    assert thinker.answer(rows, max_tokens=2).logits[1].isfinite().all()
