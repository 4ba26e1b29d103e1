"""A plugin's `FamilySpec`: its flags, presets, files and memory shares, and what happens if it is broken."""

import contextlib
import pickle

import pytest

from tests.support.plugins import installed_plugin
from tutti import catalogue, cli, client, families
from tutti.errors import SetupError
from tutti.flags import pop_keywords, read_flags, to_flags
from tutti.settings import ComputeSettings, ModelSettings, StageSettings
from tutti.supervisor import plan_stages
from tutti_runtime.doctor import model_fit
from tutti_runtime.families.minimind_o.spec import CODEC_MODEL

IMPORTS = """
from tutti.families import FamilySpec, ModelSize, Preset
from tutti.hub import ModelFiles
from tutti.settings import Flag, count, listed, switch
from tutti_runtime.families.minimind_o.spec import CODEC_MODEL
"""
GOOD = """FamilySpec(
    flags=[
        Flag("beam_size", 1, count, "N", "beams, at 100% load"),
        Flag("loud", False, switch, "", "louder"),
        Flag("tags", (), listed, "TAG[,TAG]", "tags"),
        CODEC_MODEL,
    ],
    memory_weights={"thinker": 2, "talker": 1},
    presets={"small": Preset("owner/small")},
    weight_files={"new_*.pth": lambda name: ModelFiles("owner/small")},
    sizes=[ModelSize("owner/small", 2.0)],
)"""
VALUES = {"beam_size": 4, "loud": True, "tags": ("a", "b")}
COMMANDS = [["serve"], ["stage", "thinker"], ["batch", "questions.txt", "-o", "answers"]]


@pytest.fixture
def install(tmp_path):
    """Installs a family with this spec, and gives the folder of one of its models."""

    def install(spec, name="new"):
        (tmp_path / "config.json").write_text('{"model_type": "new"}')
        points = {f"tutti.families.{role}": {"new": "absent:Family"} for role in ("thinker", "talker")}
        points["tutti.families"] = {name: "new_spec:SPEC"}
        stack.enter_context(installed_plugin(tmp_path, {"new_spec.py": f"{IMPORTS}SPEC = {spec}"}, points))
        return str(tmp_path)

    with contextlib.ExitStack() as stack:
        yield install


def model_settings(*argv):
    return ModelSettings(**read_flags(cli._parse(list(argv)), ModelSettings))


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_its_flags_and_variables_work_under_each_command(install, monkeypatch, capsys, command):
    install(GOOD)
    monkeypatch.setenv("TUTTI_TAGS", "a, b")
    monkeypatch.setenv("TUTTI_BEAM_SIZE", "9")
    assert model_settings(*command, "--beam-size", "4", "--loud").family_flags == VALUES
    with pytest.raises(SystemExit):
        cli.main([command[0], "--help"])
    assert "beams, at 100% load (default: 1)" in capsys.readouterr().out


def test_its_flags_reach_each_stage_with_its_share_of_the_card(install, monkeypatch):
    monkeypatch.delenv("TUTTI_WEIGHT_CACHE_DIR")
    install(GOOD)
    keywords = {"model": "small", "image_model": "none", "codec_model": "my/codec", **VALUES}
    served = ModelSettings(**pop_keywords(keywords, ModelSettings))
    stages = plan_stages(served, ComputeSettings(), {})
    assert [stage.gpu_memory_utilization for stage in stages.values()] == [0.6, 0.3]
    for role, stage in stages.items():
        child = StageSettings(**read_flags(cli._parse(["stage", role, *to_flags(stage)]), StageSettings))
        assert len({child, stage, pickle.loads(pickle.dumps(stage))}) == 1
        assert child.family_flags == VALUES
        assert child.codec_model == child.value_of(CODEC_MODEL) == "my/codec"


def test_a_bad_keyword_of_the_client_is_named(install):
    install(GOOD)
    with pytest.raises(SetupError, match="beam_size is 0: must be a whole"), client.serve(beam_size=0):
        pass


def test_batch_refuses_its_flag_for_a_server_that_is_already_running(install, tmp_path, capsys):
    install(GOOD)
    (file := tmp_path / "questions.txt").write_text("Hello")
    assert cli.main(["batch", str(file), "-o", str(tmp_path), "--url", "127.0.0.1:1", "--loud"]) == 1
    assert "--loud is for a server that this command starts" in capsys.readouterr().err


def test_its_presets_files_and_sizes_join_the_catalogue(install):
    install(GOOD)
    assert catalogue.resolve("small") == catalogue.PRESETS["small"] == catalogue.Model("owner/small", "new")
    model = catalogue.resolve("out/new_768.pth")
    assert (model.model_type, model.files().name) == ("new", "owner/small")
    assert catalogue.resolve("new_folder/sft_768.pth").model_type == "minimind-o"
    assert ["owner/small", " 2.1 GB"] in model_fit.fit_table([])


def with_flag(name):
    return f'FamilySpec(flags=[Flag("{name}", "", str, "TEXT", "")])'


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("__import__('an_absent_library')", "No module named 'an_absent_library'"),
        ("not valid Python", "invalid syntax"),
        ("{}", "it is not a FamilySpec"),
        (with_flag("beam-size"), "must have the form max_size"),
        ('FamilySpec(flags=[Flag("loud", True, switch, "", "")])', "--loud must be off by default"),
        ("FamilySpec(flags=[CODEC_MODEL.name])", "'str' object has no attribute"),
        (with_flag("talker_device"), "its flag --talker-device is one of Tutti's own"),
        (with_flag("codec_model"), "its flag --codec-model belongs to the family 'minimind-o'"),
        ('FamilySpec(presets={"compact": Preset("a/b")})', "preset 'compact' belongs to the family 'llama'"),
        ('FamilySpec(weight_files={"*.pth": ModelFiles})', "file pattern '*.pth' belongs to"),
    ],
)
def test_a_broken_spec_is_reported_and_harms_no_other_model(install, capsys, spec, cause):
    folder = install(spec)
    for model in (folder, "small"):
        with pytest.raises(SetupError, match=r"The family 'new' \(new_spec:SPEC\) cannot be") as raised:
            catalogue.resolve(model)
        assert cause in raised.value.message
    with pytest.raises(SystemExit):
        cli.main(["serve", "--beam-size", "4"])
    assert cause in capsys.readouterr().err and cause in model_fit.notes([])[-1]
    for command in COMMANDS:
        assert model_settings(*command, "--codec-model", "my/codec") == ModelSettings(codec_model="my/codec")
    assert catalogue.resolve("compact").memory_weights() == {"thinker": 15}


def test_a_second_spec_does_not_replace_the_first(install):
    install(GOOD, name="llama")
    assert list(families.installed().spec("llama").presets) == ["compact"]
    assert "another package registers the same name" in families.installed().errors["llama"]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_no_family_can_take_the_name_of_a_commands_own_argument(command):
    own = set(vars(cli._parse(command))) - {flag.name for flag in families.installed().flags()}
    assert own <= families._reserved_names()
