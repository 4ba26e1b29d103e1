"""The stage and vLLM's processes end together, whichever goes first."""

import json

import grpc
import pytest

from tests.support.processes import HOST, StageProcess, describe, run_tutti
from tests.support.qwen import tiny
from tests.support.qwen_media import video
from tests.support.reciter import save_reciter
from tests.system.test_tools import ANSWER, CALLS, CHAIN, THOUGHT
from tests.vllm.thinkers import assert_same, on_vllm, text, think, vllm_processes, wait_until_gone
from tutti.rpc import free_port
from tutti.v1.thinker_pb2 import ThinkRequest
from tutti.v1.thinker_pb2_grpc import ThinkerServiceStub


def thinker(model, *flags):
    return StageProcess("thinker", "--model", model, "--asr-model", "none", "--enforce-eager", *flags)


def test_it_reasons_and_calls_tools_and_a_dead_engine_ends_the_reply_and_the_stage(tmp_path):
    save_reciter(tmp_path, CHAIN)
    tools = [json.dumps({"type": "function", "function": {"name": name}}) for name, _ in CALLS]
    prompt = {"messages": [{"role": "user", "parts": [{"text": "Is it warm?"}]}], "tools": tools}
    with thinker(tmp_path, *on_vllm()) as stage:
        answer = think(stage.ready().address, prompt=prompt, sampling={"temperature": 0})
        assert (text(answer), "".join(delta.reasoning for delta in answer["delta"])) == (ANSWER, THOUGHT)
        calls = [call for delta in answer["delta"] for call in delta.tool_calls]
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS

        (engine,) = vllm_processes(stage)
        engine.suspend()
        with grpc.insecure_channel(stage.address) as channel:
            request = ThinkRequest(start={"prompt": prompt})
            call = ThinkerServiceStub(channel).Think(iter([request]), timeout=120)
            assert next(call).HasField("accepted")
            engine.kill()
            with pytest.raises(grpc.RpcError) as failure:
                list(call)
        assert failure.value.code() == grpc.StatusCode.UNAVAILABLE
        assert stage.popen.wait(60) == 1
        assert "vLLM's engine has died" in stage.log


def test_qwen2_5_vl_takes_video_and_its_engine_ends_with_a_stage_that_is_killed():
    parts = [{"media": {"modality": "MODALITY_VIDEO", "data": video("qwen2_5_vl")}}, {"text": "Who?"}]
    start = {
        "prompt": {"messages": [{"role": "user", "parts": parts}]},
        "sampling": {"temperature": 0, "max_tokens": 10, "logprobs": 5},
    }
    flags = on_vllm(num_gpu_blocks_override=100)
    with thinker(tiny("qwen2_5_vl"), *flags) as stage, thinker(tiny("qwen2_5_vl")) as native:
        assert_same(think(stage.ready().address, **start), think(native.ready().address, **start))
        # With no --max-model-len, the context is what the cache holds.
        assert 1500 < describe(stage.address).info.max_model_len <= 1600
        workers = vllm_processes(stage)
        stage.popen.kill()
        wait_until_gone(workers)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            ["--engine-args", '{"blok_size": 16}'],
            "no engine argument 'blok_size'. Did you mean 'block_size'?",
        ),
        (["--tensor-parallel-size", 3], "does not divide the attention heads"),
    ],
)
def test_what_vllm_refuses_is_named(flags, words):
    model = ["--model", tiny("qwen2_5_vl"), "--asr-model", "none"]
    result = run_tutti("stage", "thinker", "--port", free_port(HOST), *model, "--engine", "vllm", *flags)
    assert result.returncode and words in result.stderr and "Traceback" not in result.stderr
