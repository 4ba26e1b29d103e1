"""Requests in the forms that vLLM-Omni's example clients write, read in the ways that they read."""

import base64
import io
import wave

import openai
import pytest
from PIL import Image

from tests.gateway.scripted import QUESTION, Stage, chain, gateway

PER_STAGE = [
    {"temperature": 0.0, "top_k": -1, "max_tokens": 2048, "seed": 42, "detokenize": True},
    {"temperature": 0.9, "top_k": 50, "seed": 42, "detokenize": False, "stop_token_ids": [2150]},
    {"top_p": 1.0, "top_k": -1, "max_tokens": 65536, "detokenize": True, "repetition_penalty": 1.1},
]
PICTURE = {"height": 48, "width": 64, "num_inference_steps": 2, "true_cfg_scale": 4.0, "seed": 42}


def frames(text):
    with wave.open(io.BytesIO(base64.b64decode(text))) as file:
        return file.getnframes()


def client(apis):
    url, http = f"{apis.gateway.settings.url}/v1", openai.DefaultAsyncHttpxClient(verify=False)
    return openai.AsyncOpenAI(base_url=url, api_key="EMPTY", max_retries=0, http_client=http)


@pytest.mark.parametrize(
    "options",
    [
        {"modalities": None, "extra_body": {"sampling_params_list": PER_STAGE, "mm_processor_kwargs": {}}},
        {"modalities": ["audio"]},
    ],
)
async def test_text_and_speech_are_two_choices_or_two_kinds_of_chunk(options):
    async with gateway(*chain(), default_modalities=("text", "audio")) as apis, client(apis) as sdk:
        ask = {"model": "toy-thinker", **QUESTION, **options}
        text, speech = (await sdk.chat.completions.create(**ask)).choices
        chunks = [chunk async for chunk in await sdk.chat.completions.create(**ask, stream=True)]
    assert (text.message.content, text.message.audio) == ("Hello there.", None)
    assert (speech.message.content, frames(speech.message.audio.data)) == (None, 3000)
    words, files = (
        [x.choices[0].delta.content for x in chunks if x.modality == y] for y in ("text", "audio")
    )
    assert ("".join(words), sum(map(frames, files))) == ("Hello there.", 3000)


@pytest.mark.parametrize(
    ("options", "speaks"),
    [
        ({"modalities": ["text", "audio"]}, True),
        ({"modalities": ["audio"], "audio": {}, "sampling_params_list": PER_STAGE}, True),
        ({"modalities": ["text"], "sampling_params_list": PER_STAGE}, False),
    ],
)
async def test_any_other_request_has_one_choice(options, speaks):
    async with gateway(*chain()) as apis:
        (choice,) = (await apis.chat(QUESTION | options)).json()["choices"]
    assert (choice["message"]["content"], "audio" in choice["message"]) == ("Hello there.", speaks)


@pytest.mark.parametrize("roles", [["diffusion"], ["thinker", "diffusion"]])
async def test_a_literal_extra_body_with_no_model_draws(roles):
    *_, diffusion = stages = [Stage(role) for role in roles]
    async with gateway(*stages) as apis:
        reply = await apis.chat({**QUESTION, "extra_body": {**PICTURE, "num_outputs_per_prompt": 1}})
        as_text = await apis.chat({**QUESTION, "extra_body": PICTURE, "modalities": ["text"]})
    url = reply.json()["choices"][0]["message"]["content"][0]["image_url"]["url"]
    assert Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).size == (64, 48)
    assert [(x.prompt, x.width, x.steps, x.seed) for x in diffusion.starts] == [("Hi", 64, 2, 42)]
    assert as_text.status_code == 400
