"""Downloads from a loopback ModelScope."""

import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.gguf_files import blank_model, write
from tests.support.modelscope import modelscope_with
from tutti import __version__, catalogue
from tutti.errors import SetupError
from tutti.hub import ModelFiles, uses_modelscope
from tutti.repositories import modelscope

WEIGHTS = random.Random(0).randbytes(200_000)
FILES = {"config.json": b'{"model_type": "llama"}', "a b/模型.bin": WEIGHTS, "empty.txt": b""}
_NUMBERS = itertools.count()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    name = f"org/model-{next(_NUMBERS)}.5"  # A process remembers which models the hub has just failed for.
    with modelscope_with({name: dict(FILES)}, tmp_path) as hub:
        for variable, value in hub.variables.items():
            monkeypatch.setenv(variable, value)
        hub.name, hub.files, hub.cache = name, ModelFiles(name), tmp_path / "modelscope"
        yield hub


def downloads(hub):
    return [headers["Range"] for is_hub, _, headers in hub.requests if not is_hub]


def test_files_land_where_its_client_keeps_them_and_are_asked_for_once(hub):
    snapshot = hub.cache / "models" / hub.name.replace("/", "--") / "snapshots/master"
    for _ in range(2):
        hub.requests.clear()
        assert catalogue.resolve(hub.name).model_type == "llama"
        assert {name: hub.files.get(name).read_bytes() for name in FILES} == FILES
        assert hub.files.find("absent.json") is hub.files.find("absent/config.json") is None
        assert hub.files.get("config.json") == hub.files.at_hand("config.json") == snapshot / "config.json"
        assert hub.files.listing() == {name: len(data) for name, data in FILES.items()}
    assert not hub.requests


def test_a_request_says_nothing_of_the_machine_and_only_the_hub_gets_the_token(hub, monkeypatch):
    hub.token = "secret"
    with pytest.raises(SetupError, match=r"answered 403.*MODELSCOPE_API_TOKEN"):
        hub.files.get("config.json")
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", "secret")
    hub.requests.clear()
    hub.files.get("config.json")
    assert [(is_hub, "secret" in str(headers)) for is_hub, _, headers in hub.requests] == [
        *[(True, True)] * 2,
        (False, False),
    ]
    assert {headers["User-Agent"] for *_, headers in hub.requests} == {f"tutti/{__version__}"}


@pytest.mark.parametrize("second", [None, "no range"])
def test_a_broken_download_goes_on_from_where_it_stopped(hub, second):
    hub.faults += ["cut", second]
    assert hub.files.get("a b/模型.bin").read_bytes() == WEIGHTS
    assert downloads(hub) == [None, "bytes=100000-"]


@pytest.mark.parametrize("fault", ["cut", "short"])
def test_a_download_may_break_any_number_of_times_while_it_gets_further(hub, fault):
    hub.faults += [fault] * 9
    assert hub.files.get("a b/模型.bin").read_bytes() == WEIGHTS
    assert len(downloads(hub)) == 10


def test_a_download_that_gets_no_further_ends_and_the_next_start_resumes_it(hub, monkeypatch):
    monkeypatch.setattr(modelscope, "_PAUSES", (0, 0))
    hub.models[hub.name]["two"], hub.faults = b"12", ["cut"] * 3
    with pytest.raises(SetupError, match="Check the network"):
        hub.files.get("two")
    assert hub.files.get("two").read_bytes() == b"12"
    assert downloads(hub) == [None, *["bytes=1-"] * 3]


def test_a_listed_name_cannot_lead_out_of_the_models_folder(hub, tmp_path):
    snapshot = hub.files.get("config.json").parent
    (tmp_path / "own").write_text("the user's")
    for name in (str(tmp_path / "own"), os.path.relpath(tmp_path / "own", snapshot), "../new"):
        hub.models[hub.name][name] = b"the hub's"
        with pytest.raises(SetupError, match="outside the model's folder"):
            hub.files.get(name)
    assert (tmp_path / "own").read_text() == "the user's" and not downloads(hub)[1:]


def test_a_garbled_download_is_not_kept(hub):
    hub.faults.append("garbled")
    with pytest.raises(SetupError, match="differs from the checksum"):
        hub.files.get("a b/模型.bin")
    assert hub.files.get("a b/模型.bin").read_bytes() == WEIGHTS


def test_stages_that_start_together_download_a_file_once(hub):
    with ThreadPoolExecutor(4) as threads:
        assert {path.read_bytes() for path in threads.map(hub.files.get, ["a b/模型.bin"] * 4)} == {WEIGHTS}
    assert len(downloads(hub)) == 1


def test_a_file_beyond_the_end_of_a_whole_listing(hub):
    hub.models[hub.name] |= {f"ar/{n}.mp3": b"" for n in range(3000)} | {"zh/voice.onnx": b"voice"}
    assert hub.files.get("zh/voice.onnx").read_bytes() == b"voice"


@pytest.mark.parametrize("models", ["models", "hub/models"])
def test_what_an_older_client_has_downloaded_serves_without_the_hub(hub, models):
    folder = hub.cache / models / hub.name.replace(".", "___")
    folder.mkdir(parents=True)
    (folder / "config.json").write_text('{"model_type": "qwen3"}')
    hub.status = 503
    assert catalogue.resolve(hub.name).model_type == "qwen3"
    assert hub.files.find("absent.json") is hub.files.find("also-absent.json") is None
    assert len(hub.requests) == 1


def test_a_file_that_could_not_be_fetched_is_not_taken_for_absent(hub):
    hub.files.get("config.json")
    hub.status = 503
    assert hub.files.find("never-listed/config.json") is None
    with pytest.raises(SetupError, match=r"answered 503.*Try again"):
        hub.files.find("empty.txt")


def test_names_that_differ_there(hub, monkeypatch):
    hub.models |= {"openai-mirror/whisper-base": FILES, "gongjy/mimi": FILES}
    assert ModelFiles("openai/whisper-base").find("config.json") and ModelFiles("kyutai/mimi").find(
        "config.json"
    )
    with pytest.raises(
        SetupError, match=r"404 for org/other.*TUTTI_MODELSCOPE_NAMES.*--codec-model a folder"
    ):
        ModelFiles("org/other", "--codec-model").get("onnx/model.onnx")
    monkeypatch.setenv("TUTTI_MODELSCOPE_NAMES", f"a/b=c/d, org/other={hub.name}")
    assert ModelFiles("org/other").get("config.json") == hub.files.get("config.json")
    monkeypatch.setenv("TUTTI_MODELSCOPE_NAMES", "org/other")
    with pytest.raises(SetupError, match="TUTTI_MODELSCOPE_NAMES must be as"):
        hub.files.get("config.json")


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_network(hub):
    hub.cache.touch()
    with pytest.raises(SetupError, match="Set MODELSCOPE_CACHE to a folder"):
        hub.files.get("config.json")


def test_a_gguf_model_is_known_from_its_header_alone(hub, tmp_path):
    data = write(tmp_path / "m.gguf", *blank_model()).read_bytes()
    hub.models[hub.name] = {"m-Q8_0.gguf": b"other", "small/m-Q4_K_M.gguf": data}
    for name in (hub.name, f"{hub.name}:q4_k_m", f"{hub.name}/small/m-Q4_K_M.gguf"):
        files = catalogue.resolve(name).files()
        assert files.read_json("config.json")["hidden_size"] == 32
    assert downloads(hub) == ["bytes=0-65535"] and files.get(files.shards[0]).read_bytes() == data
    hub.models[hub.name]["m-Q6_K.gguf"] = data
    assert catalogue.resolve(f"{hub.name}:Q6_K").is_gguf
    hub.models[hub.name]["renamed-Q8_0.gguf"] = data
    del hub.models[hub.name]["m-Q8_0.gguf"]
    assert catalogue.resolve(f"{hub.name}:Q8_0").files().shards == ["renamed-Q8_0.gguf"]


def test_a_header_from_an_earlier_upload_is_not_laid_over_the_new_file(hub, tmp_path):
    keys, tensors = blank_model()
    for template in ("old", "mended" * 20):
        path = write(tmp_path / "m.gguf", keys | {"tokenizer.chat_template": template}, tensors)
        hub.models[hub.name] = {path.name: path.read_bytes()}
        files = catalogue.resolve(hub.name).files()
    with pytest.raises(SetupError, match="has changed on the hub"):
        files.download()
    files = catalogue.resolve(hub.name).files()
    assert files.download() and files.header.keys["tokenizer.chat_template"] == template


def test_a_checkpoint_goes_before_the_gguf_files_beside_it_whatever_its_name(hub, tmp_path):
    data = write(tmp_path / "m.gguf", *blank_model()).read_bytes()
    hub.models["org/with-GGUF"] = FILES | {"model.safetensors": b"", "m-Q8_0.gguf": data}
    hub.models["org/only-GGUF"] = FILES | {"m-Q8_0.gguf": data}
    names = ("org/with-GGUF", "org/with-GGUF:Q8_0", "org/only-GGUF")
    assert [catalogue.resolve(name).is_gguf for name in names] == [False, True, True]


@pytest.mark.parametrize(
    ("ours", "vllms", "expected"),
    [("", "", False), ("1", "", True), ("", "True", True), ("false", "True", False)],
)
def test_vllms_variable_counts_unless_tuttis_is_set(monkeypatch, ours, vllms, expected):
    monkeypatch.setenv("TUTTI_USE_MODELSCOPE", ours)
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", vllms)
    assert uses_modelscope() == expected
