"""Chains of real processes, with stages on simulated Ascend chips."""

import base64
import contextlib
import io

import numpy as np
import pytest
from PIL import Image

from tests.support import mimi, qwen_media
from tests.support.clips import question
from tests.support.golden import CASE, MINIMIND
from tests.support.pipelines import tiny_qwen_image
from tests.support.processes import ServerProcess, StageProcess, run_tutti
from tests.support.qwen import tiny
from tests.support.simulator import simulated
from tutti import tensors
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_CODES, MODALITY_TEXT

GREEDY = {"temperature": 0}
SPEECH = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}


def devices(server):
    return {role: (stage.info.device, stage.info.dtype) for role, stage in server.stages().items()}


@pytest.mark.slow
def test_a_thinker_on_a_310p_a_talker_on_a_910_and_a_vocoder_on_the_cpu():
    shared_atb = {"SIMULATED_NPU_SHARES_ATB": "1"}
    model = ["--model", MINIMIND, "--codec-model", mimi.tiny_mimi(), "--max-num-batched-tokens", 32]
    with contextlib.ExitStack() as stack:
        flags = []
        for role, own, environment in [
            ("thinker", ["--device", "ascend310p:1,ascend310p:0"], simulated("310p") | shared_atb),
            ("talker", ["--device", "ascend910", "--dtype", "float16"], simulated("910")),
            ("code2wav", ["--device", "cpu"], {}),
        ]:
            stage = stack.enter_context(StageProcess(role, *model, *own, env=environment))
            flags.append((role, stage))
        addresses = [x for role, stage in flags for x in (f"--{role}", stage.ready().address)]
        gateway = stack.enter_context(ServerProcess("gateway", *addresses)).ready()
        events = gateway.chat(
            prompt={"token_ids": CASE["prompt_ids"]},
            sampling=GREEDY,
            speech={"talker_sampling": GREEDY},
            modalities=[MODALITY_TEXT, MODALITY_CODES, MODALITY_AUDIO],
        )
        assert devices(gateway) == {
            "thinker": ("npu:1", "float16"),
            "talker": ("npu:0", "float16"),
            "code2wav": ("cpu", "float32"),
        }
    assert [delta.token_id for delta in events["delta"]] == CASE["text_ids"]
    codes = np.concatenate([tensors.decode(frame.tensors["mimi.codes"]) for frame in events["codes"]])
    # The recording is float32, and one near tie would change all that follows it.
    assert codes[:3].tolist() == CASE["frames"][:3]
    samples = np.frombuffer(b"".join(events["audio"]), "<i2") / 32768
    np.testing.assert_allclose(samples, mimi.reference_waveform(codes).clip(-1, 1), atol=1e-3)


@pytest.mark.slow
def test_a_310p_refuses_qwen_omni_as_it_starts():
    ended = run_tutti(
        "stage", "talker", "--model", tiny("qwen3_omni_moe"), "--device", "ascend310p", env=simulated("310p")
    )
    assert ended.returncode
    assert "An ascend310p cannot run the talker of qwen3_omni_moe" in ended.stderr
    assert "Traceback" not in ended.stderr


@pytest.mark.slow
def test_all_four_stages_on_a_910():
    flags = ["--thinker-device", "ascend910:0,ascend910:1", "--image-model", tiny_qwen_image()]
    flags += ["--max-num-seqs", 2, "--max-num-batched-tokens", 64, "--max-model-len", 1024]
    with ServerProcess(
        "serve", tiny("qwen3_omni_moe"), *flags, env=simulated("910", bytes=1 << 30)
    ) as server:
        client = server.ready().client()
        url = f"data:image/png;base64,{base64.b64encode(qwen_media.picture()).decode()}"
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        extra = {"sampling_params_list": [{}, {"max_tokens": 12, "ignore_eos": True}]}
        reply = client.chat.completions.create(
            model=client.models.list().data[0].id, messages=messages, max_tokens=6, extra_body=extra, **SPEECH
        )
        assert np.frombuffer(base64.b64decode(reply.choices[0].message.audio.data), "<i2").std() > 100
        drawn = client.images.generate(prompt="a cup", size="64x48", extra_body={"num_inference_steps": 2})
        assert np.asarray(Image.open(io.BytesIO(base64.b64decode(drawn.data[0].b64_json)))).std() > 10
        assert devices(server) == {
            **dict.fromkeys(["thinker", "talker", "diffusion"], ("npu:0", "bfloat16")),
            "code2wav": ("npu:0", "float32"),
        }


@pytest.mark.slow
def test_the_default_model_transcribes_and_speaks_on_a_310p():
    """Real weights, in float16: Whisper, SmolLM2 and Piper's decoder."""
    flags = ["--device", "ascend310p", "--image-model", "none", "--max-num-seqs", 1]
    flags += ["--max-model-len", 512, "--thinker-kv-cache-memory-bytes", 32 << 20]
    with ServerProcess("serve", *flags, env=simulated("310p")) as server:
        client = server.ready().client()
        clip = {
            "data": base64.b64encode(question("What is the capital of France?")).decode(),
            "format": "wav",
        }
        messages = [{"role": "user", "content": [{"type": "input_audio", "input_audio": clip}]}]
        options = SPEECH | {"audio": {"voice": "alloy", "format": "wav"}}
        reply = client.chat.completions.create(
            model="compact", messages=messages, max_tokens=8, temperature=0, **options
        )
        speech = reply.choices[0].message.audio
        assert "Paris" in speech.transcript
        heard = client.audio.transcriptions.create(
            model="compact", file=("a.wav", base64.b64decode(speech.data))
        )
        assert "Paris" in heard.text
        assert devices(server)["thinker"] == devices(server)["code2wav"] == ("npu:0", "float16")
