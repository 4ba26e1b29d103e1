"""The default model's real weights as a GGUF file, with everything downloaded from a loopback ModelScope."""

import base64
import json

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoModelForCausalLM

from tests.support.clips import question
from tests.support.engines import SMOL
from tests.support.gguf_files import size_keys, tensors_of, vocabulary_of, write
from tests.support.modelscope import modelscope_with
from tests.support.piper import MEDIUM
from tests.support.processes import ServerProcess
from tests.support.schemas import TEXT, record
from tutti.hub import ModelFiles
from tutti_runtime.families.piper.spec import REPOSITORY

pytestmark = pytest.mark.slow

MODEL = "org/SmolLM2-GGUF:Q8_0"


def published(name, *filenames):
    return {filename: ModelFiles(name).get(filename).read_bytes() for filename in filenames}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    home = tmp_path_factory.mktemp("gguf")
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    keys = size_keys(model.config.to_dict()) | vocabulary_of(ModelFiles(SMOL), "smollm")
    path = write(home / "smollm2-q8_0.gguf", keys, tensors_of(model, lambda _: Type.Q8_0))
    whisper = ("config.json", "generation_config.json", "tokenizer.json", "model.safetensors")
    voice = (f"en/en_US/ljspeech/medium/{MEDIUM}.onnx{suffix}" for suffix in ("", ".json"))
    models = {
        MODEL.partition(":")[0]: {path.name: path.read_bytes()},
        "openai-mirror/whisper-tiny": published("openai/whisper-tiny", *whisper),
        REPOSITORY: published(REPOSITORY, *voice),
    }
    flags = ("--asr-model", "openai/whisper-tiny", "--voice", MEDIUM, "--image-model", "none")
    with (
        modelscope_with(models, home) as hub,
        ServerProcess("serve", MODEL, *flags, env=hub.variables) as server,
    ):
        yield server.ready().client()


def ask(client, content, **options):
    messages = [{"role": "user", "content": content}]
    return client.chat.completions.create(model=MODEL, messages=messages, temperature=0, **options).choices[0]


def test_it_hears_a_question_and_answers_aloud(client):
    sound = {"data": base64.b64encode(question("What is the capital of France?")).decode(), "format": "wav"}
    speech = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}}
    reply = ask(client, [{"type": "input_audio", "input_audio": sound}], max_tokens=10, **speech).message
    said = ("reply.wav", base64.b64decode(reply.audio.data))
    assert "Paris" in reply.content
    assert "Paris" in client.audio.transcriptions.create(model="whisper-1", file=said).text


def test_it_stops_by_itself_and_keeps_to_a_schema_and_a_tool(client):
    assert ask(client, "Say hello.", max_tokens=100).finish_reason == "stop"
    form = {"type": "json_schema", "json_schema": {"name": "reply", "schema": record(city=TEXT)}}
    assert json.loads(
        ask(client, "Name the capital of France.", response_format=form).message.content
    ).keys() == {"city"}
    tool = {"type": "function", "function": {"name": "get_weather", "parameters": record(city=TEXT)}}
    call, *_ = ask(client, "Weather in Paris?", tools=[tool], tool_choice="required").message.tool_calls
    assert call.function.name == "get_weather" and "Paris" in json.loads(call.function.arguments)["city"]
