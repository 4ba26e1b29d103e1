import argparse
import re

import pytest

from tutti import plugins
from tutti.cli import main
from tutti.errors import SetupError
from tutti.flags import add_flags, read_flags, to_flags
from tutti.rest import client_options
from tutti.settings import GatewaySettings, StageSettings, item_limits


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    monkeypatch.delenv("TUTTI_WEIGHT_CACHE_DIR")


def parse(kind, *words):
    parser = argparse.ArgumentParser()
    add_flags(parser, kind)
    return kind(**read_flags(parser.parse_args(words), kind))


def test_a_flag_wins_over_a_variable_and_an_empty_variable_is_unset(monkeypatch):
    for name, value in {"PORT": "1", "MAX_NUM_SEQS": " 7\r", "ENFORCE_EAGER": "False", "MODEL": ""}.items():
        monkeypatch.setenv(f"TUTTI_{name}", value)
    assert parse(StageSettings, "--port", "2", "--max_model_len=9") == StageSettings(
        port=2, max_num_seqs=7, max_model_len=9
    )


def test_settings_reach_a_child_process_unchanged():
    settings = StageSettings(
        model="-odd name", voice=("a", "b"), enforce_eager=True, gpu_memory_utilization=0.5
    )
    assert parse(StageSettings, *to_flags(settings)) == settings


def test_an_empty_api_key_does_not_open_the_server(capsys):
    with pytest.raises(SystemExit):
        parse(GatewaySettings, "--api-key", "")
    assert "must not be empty" in capsys.readouterr().err


def test_item_limits_in_either_spelling():
    for text in ("image=4, video=0", '{"image": 4, "video": 0}'):
        limits = parse(StageSettings, "--limit-mm-per-prompt", text).limit_mm_per_prompt
        assert item_limits(limits) == {"image": 4, "video": 0}


def test_a_bad_value_names_its_flag_or_variable(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        parse(GatewaySettings, "--thinker", "http://localhost:1")
    assert "--thinker: must be HOST:PORT" in capsys.readouterr().err
    monkeypatch.setenv("TUTTI_PORT", "70000")
    with pytest.raises(SetupError, match="TUTTI_PORT is '70000': must be a port"):
        parse(GatewaySettings)


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--thinker a:1 --thinker b:2", "--thinker is given more than once, and only the last counts. Give"),
        ("--thinker b:2 --api-key hidden --api_key other", "--api_key is given more than once"),
        ("--thinker b:2 --talker a:1 --thinker=b:2", ""),
    ],
)
def test_a_repeated_flag_drops_no_value_without_a_word(monkeypatch, capsys, flags, warning):
    started = []
    monkeypatch.setattr(plugins, "load", lambda *_: started.append)
    assert main(["gateway", *flags.split()]) == 0 and started[0].thinker == ("b:2",)
    said = capsys.readouterr().err
    assert warning in said and bool(said) == bool(warning) and "hidden" not in said


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--check --quantization int4 --talker-device cpu", ["--quantization", "--talker-device"]),
        ("--text-only", ["--text-only"]),
        ("--check --device cpu --dtype float32 --enforce-eager", []),
    ],
)
def test_doctor_names_the_flags_that_it_does_not_use(monkeypatch, capsys, flags, named):
    monkeypatch.setattr(plugins, "load", lambda *_: lambda *_: True)
    assert main(["doctor", *flags.split()]) == 0
    assert re.findall(r"--[a-z-]+", capsys.readouterr().err) == named


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.1.1", "LocalHost", "[::1]", "tutti.example"])
def test_a_proxy_is_used_for_any_host_but_this_machine(host):
    assert client_options(f"http://{host}:8000", None)["trust_env"] == (host == "tutti.example")
