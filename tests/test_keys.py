"""Each key is declared once, and everything else about it follows from the declaration."""

import json
import pickle
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import fedmoo_app
from fedmoo_app import settings as settings_module
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.keys import Keys, Topic, declared_keys, key
from fedmoo_app.cli.main import app
from fedmoo_app.records.point_log import read_log
from fedmoo_app.records.table_keys import TableKeys
from fedmoo_app.report.settings import labelled_settings, shown_settings
from fedmoo_app.report.stored import read_run
from fedmoo_app.runs.sweeps.design_point import id_parts, point_settings, settings_id
from fedmoo_app.runs.sweeps.sweep_file import read_sweep
from fedmoo_app.settings import DEFAULTS, all_keys, parse_settings, run_config

ROOT = Path(__file__).parents[1]
RELEASES = ROOT / "tests" / "release"
SCRIPT = runpy.run_path(str(ROOT / "scripts" / "write_keys.py"))
APP_CONFIG = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["flwr"]["app"][
    "config"
]
AC60215 = json.loads((RELEASES / "ac60215" / "defaults.json").read_text())
AUTO_KEYS = [name for name, each in all_keys().items() if each.listed_default != each.default]
TINY = {"num-partitions": 2, "n-ac": 2, "n-sc": 1, "num-server-rounds": 1, "model": "mlp"}


def quiet_run(config):
    return fedmoo_app.run(config, log=lambda line: None)


@pytest.mark.parametrize("path", SCRIPT["FILES"], ids=lambda path: path.name)
def test_the_written_files_are_up_to_date(path):
    text = path.read_text("utf-8")
    assert SCRIPT["FILES"][path](text) == text, "Run scripts/write_keys.py."


def test_the_flower_app_and_the_reference_list_every_key_and_choose_none():
    reference = (ROOT / "docs/reference/configuration.md").read_text("utf-8")
    rows = re.findall(r"^\| `([a-z-]+)` \| `(.+?)` \|", reference, re.MULTILINE)
    assert tomllib.loads("\n".join(" = ".join(row) for row in rows)) == APP_CONFIG
    assert APP_CONFIG.keys() == DEFAULTS.keys()
    assert (APP_CONFIG["learning-rate"], APP_CONFIG["seed"]) == ("auto", 0)
    assert parse_settings(APP_CONFIG).chosen_keys == set()


def test_every_declaration_is_complete():
    for name, each in all_keys().items():
        assert each.help[0].isupper() and each.help.endswith("."), name
        assert not isinstance(each.needs, str) or each.needs in all_keys(), name
        # Pydantic does not validate defaults.
        assert parse_settings({name: each.default}).changed() == {}


def test_the_settings_load_no_heavy_library():
    code = "import sys, fedmoo_app.settings; print({'scipy', 'torch', 'flwr'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT) == "set()\n"


def test_a_key_cannot_be_declared_twice():
    class Again(Keys):
        sheet: str = key("", "This is a second declaration.")

    class Both(TableKeys, Again):
        pass

    with pytest.raises(TypeError, match="sheet is declared twice"):
        declared_keys(Both)


def test_the_repr_of_the_table_keys_stays_as_sites_have_hashed_it():
    assert ascii(TableKeys(sheet="a")).startswith(
        "TableKeys(columns='', encoding='', decimal_mark='auto', sheet='a', label_map='', "
        "missing='fill', missing_values='', "
    )


class JitterKeys(Keys):
    topic = Topic.TRAINING

    jitter: float = key(0.0, "Updates are jittered by this much.", ge=0, lt=1, label="Jitter")
    jitter_steps: int = key(3, "It takes this many steps.", planned=True, resume="free")


def test_one_more_class_of_keys_needs_one_line(monkeypatch, tmp_path):
    before = settings_id(parse_settings(TINY))
    monkeypatch.setattr(settings_module, "STAGES", [SimpleNamespace(Config=JitterKeys)])

    settings = parse_settings({"jitter": "0.5", "jitter-steps": "auto"})
    assert settings.pick(JitterKeys) == JitterKeys(jitter=0.5, jitter_steps=3)
    assert pickle.loads(pickle.dumps(settings)) == settings
    assert settings_id(parse_settings(TINY)) == before
    with pytest.raises(SettingError, match=r"^jitter=1: must be less than 1"):
        parse_settings({"jitter": 1})
    assert "Its range is [0, 1)." in CliRunner().invoke(app, ["keys", "jitter"]).output
    reference, project = (write(path.read_text("utf-8")) for path, write in SCRIPT["FILES"].items())
    assert '| `jitter-steps` | `"auto"` |' in reference and "\njitter = 0.0\n" in project

    config = TINY | {"jitter": 0.5, "output-dir": str(tmp_path), "resume": True}
    quiet_run(config)
    assert labelled_settings(read_run(tmp_path)) == {"Jitter": 0.5}
    assert quiet_run(config | {"jitter-steps": 9, "num-server-rounds": 2})["rounds"] == 2
    with pytest.raises(SettingError, match=r"^jitter=0\.2: differs from the run to resume"):
        quiet_run(config | {"jitter": 0.2})


@pytest.mark.parametrize("name", AUTO_KEYS)
def test_auto_is_unchosen_and_the_default_value_is_chosen_in_a_config_of_any_size(name):
    default = all_keys()[name].default
    for others in ({}, APP_CONFIG):
        left, chosen = (parse_settings(others | {name: value}) for value in ("auto", default))
        assert (left.chosen_keys, chosen.chosen_keys) == (set(), {name})
        assert left.as_config()[name] == chosen.as_config()[name] == default
    assert chosen.updated({name: "auto"}).chosen_keys == set()
    for settings in (left, chosen):
        for stored in (settings.as_config(), settings.as_listed()):
            assert parse_settings(stored) == settings
            assert parse_settings(stored).chosen_keys == settings.chosen_keys


def test_the_goal_and_the_scope_follow_from_other_keys_only_while_they_are_auto():
    budget, private = {"budget-mb": 2}, {"privacy": "client", "epsilon": 4}
    assert parse_settings(APP_CONFIG).goal == "diminishing-returns"
    assert parse_settings(APP_CONFIG | {"n-sc": 2}).goal == "keep:0.99"
    assert parse_settings(APP_CONFIG | budget).goal == "best"
    assert parse_settings(APP_CONFIG | budget | {"plan-goal": "keep:0.99"}).goal == "keep:0.99"
    assert parse_settings(APP_CONFIG).scope == "all"
    for steered in ({"n-ac": 5}, {"n-sc": 2}, {"regressor": "linear"}):
        assert parse_settings(APP_CONFIG | steered).scope == "counts"
    assert parse_settings(APP_CONFIG | private).scope == "all"
    assert parse_settings(APP_CONFIG | private | {"plan-scope": "counts"}).scope == "counts"


@pytest.mark.parametrize("stored", [DEFAULTS, AC60215], ids=["today", "ac60215"])
def test_a_change_or_a_keyword_chooses_a_key_of_a_stored_config(stored):
    # The earlier release's default scope and model have to be chosen now.
    kept = {"plan-scope", "model"} if stored is AC60215 else set()
    assert parse_settings(stored).chosen_keys == kept
    assert parse_settings({k: str(value) for k, value in stored.items()}).chosen_keys == kept
    assert parse_settings(stored | {"codec": "lattice"}).chosen_keys == {"codec", *kept}
    assert parse_settings(run_config(stored, {"codec": "float32"})).chosen_keys == {"codec", *kept}


@pytest.mark.parametrize("path", sorted(RELEASES.glob("*/runs/*/summary.json")), ids=str)
def test_a_released_summary_chose_only_what_differs_from_the_defaults(path):
    config = json.loads(path.read_text())["config"]
    differing = {k for k in config if config[k] != AC60215[k]}
    scope = set() if config.get("privacy") else {"plan-scope"}
    # A pretrained model has other defaults now.
    own = {"trainable", "optimizer", "precision"} if config["model"].startswith("hf:") else set()
    assert parse_settings(config).chosen_keys == differing | scope | own | {"model"}


def test_the_goal_that_ac60215_stored_as_chosen_stays_chosen():
    settings = parse_settings(AC60215 | {"budget-mb": 2, "plan-goal": "keep:0.990"})
    assert (settings.goal, settings.as_config()["plan-goal"]) == ("keep:0.99", "keep:0.99")
    assert parse_settings(AC60215 | {"budget-mb": 2}).goal == "best"


def test_an_app_keeps_a_declared_default_from_a_plan_only_if_it_knows_auto():
    declared = {"plan-scope": "all", "codec": "float32"}
    assert "codec" not in fedmoo_app.FedMooStrategy(declared).settings.chosen_keys
    assert "codec" in fedmoo_app.FedMooStrategy(APP_CONFIG | declared).settings.chosen_keys


def test_auto_keys_names_only_keys_that_can_be_auto():
    with pytest.raises(SettingError, match=r"^auto-keys=.*: seed is not a key whose"):
        parse_settings({"auto-keys": "codec,seed"})


@pytest.mark.parametrize(
    ("config", "stored_id"),
    [
        ({"budget-mb": 2, "plan-scope": "counts"}, "3122748cf22aae06"),
        ({"budget-mb": 2, "plan-scope": "counts", "plan-goal": "keep:0.99"}, "b04dc8a08ce54a1f"),
        ({"plan-scope": "all", "aggregator": "mean", "seed": 0}, "9861a05c5c60ad2c"),
        ({"aggregator": "mean", "seed": 0}, "9861a05c5c60ad2c"),
        ({"privacy": "client", "epsilon": 4, "batch-size": 32}, "8c34bdb2479573ad"),
        (
            {"n-ac": 4, "n-sc": 2, "batch-size": 32, "tensorboard": True, "threads": 2},
            "80d2a340bd424764",
        ),
    ],
)
def test_a_point_keeps_the_id_that_it_had_before_keys_could_be_auto(config, stored_id):
    assert settings_id(parse_settings(config)) == stored_id


@pytest.mark.parametrize("goal", [{}, {"plan-goal": "keep:0.99"}])
def test_a_points_settings_give_its_goal_again(goal):
    settings = parse_settings({"budget-mb": 2} | goal)
    assert parse_settings(point_settings(settings)).goal == goal.get("plan-goal", "best")


@pytest.mark.parametrize("name", ["slides-iid", "attacks"])
def test_a_published_sweep_finds_its_points(name):
    points = read_sweep(ROOT / "experiments" / f"{name}.toml", {})
    stored = read_log(ROOT / "experiments" / "results" / f"{name}.jsonl")
    assert {settings_id(each) for each in points} == {id_parts(each)[0] for each in stored}


@pytest.mark.parametrize(("scope", "count"), [("counts", 1), ("all", 2)])
def test_auto_and_the_default_are_two_points_only_where_a_plan_sets_the_key(tmp_path, scope, count):
    (tmp_path / "sweep.toml").write_text('[grid]\nbatch-size = ["auto", 32]\n')
    assert len(read_sweep(tmp_path / "sweep.toml", {"plan-scope": scope})) == count


def test_a_report_shows_the_settings_that_had_an_effect_and_hides_secrets(tmp_path):
    private = {"privacy": "sample", "epsilon": 8, "privacy-seed": "hunter2"}
    quiet_run(TINY | private | {"output-dir": str(tmp_path)})
    shown = shown_settings(read_run(tmp_path))
    expected = {"seed": 0, "learning-rate": 0.05, "delta": 1e-5, "privacy-seed": "hidden"}
    assert expected.items() <= shown.items()
    assert not shown.keys() & {"auto-keys", "momentum", "upload-share", "plan-goal", "threshold"}


def test_the_command_line_explains_keys():
    def output(*arguments):
        return " ".join(CliRunner().invoke(app, arguments).output.split())

    assert output("keys", "learning_rate") == (
        'learning-rate = "auto" This is the learning rate of the clients\' optimiser. '
        "Unless a plan sets it, it is 0.05."
    )
    everything, overview = output("keys"), output("run", "--help")
    assert all(f"{name} = " in everything and name in overview for name in all_keys())
    assert "](" not in everything
    error = CliRunner().invoke(app, ["keys", "lamda"]).exception
    assert isinstance(error, FedmooError) and "Did you mean lambda?" in str(error)
