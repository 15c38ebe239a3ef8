"""The commands of the releases. Later releases may add to them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

import fedmoo_app
from fedmoo_app.cli.main import app

# An argument is one value, any number of them, or at least one.
ONE, ANY, SOME = (1, True), (-1, False), (-1, True)
# An option that has no default of its own must be given, may be repeated, or takes no value.
REQUIRED, REPEATED, FLAG = "<required>", "<repeated>", "<flag>"
COMMANDS = {
    # The releases' default was flower, which gives the same weights: see the changelog.
    "run": ([ANY], {"--engine": "auto", "--nodes": 0}),
    "federation": ([ANY], {"--site": REPEATED, "--sites": 0}),
    "federation-keys": ([ONE], {"--host": REPEATED, "--site": REPEATED}),
    "evaluate": (
        [ONE, ONE],
        {"--label-column": "", "--data-dir": "", "--sites": FLAG, "--model": "", "--json": FLAG},
    ),
    "sweep": ([ONE, ANY], {"--output": None, "--cores": 0, "--min-accuracy": None}),
    "table": ([ONE], {"--min-accuracy": None}),
    "plan": ([ANY], {"--json": FLAG, "--pilot": FLAG}),
    "report": ([SOME], {"--output": Path("report.html"), "--figures": None}),
    "complexity": (
        [ONE],
        {
            "--embedding": "pca-tsne",
            "--data-dir": "",
            "--label-column": "label",
            "--seed": 0,
            "--json": FLAG,
        },
    ),
    "surrogate fit": (
        [ANY],
        {"--output": REQUIRED, "--regressor": REPEATED, "--with-shipped": FLAG},
    ),
    "surrogate evaluate": ([ANY], {"--regressor": REPEATED, "--json": FLAG}),
}
OWN_CODE = {"--client": None, "--model": "", "--task": ""}
FOLDER = {"--folder": Path("/etc/fedmoo")}
ADDED_BY_AC60215 = {
    "evaluate": ([ONE, ONE, ANY], OWN_CODE),
    "inspect": ([ONE, ANY], {"--json": FLAG}),
    "predict": (
        [ONE, ONE, ANY],
        {"--output": None, "-o": None, "--id-columns": "", "--data-dir": "", **OWN_CODE},
    ),
    "export": ([ONE, ONE], OWN_CODE),
    "federation-setup": (
        [ONE],
        {
            "--host": REQUIRED,
            "--site": REQUIRED,
            "--port": 443,
            "--venv": "/opt/fedmoo/.venv",
            "--pin": FLAG,
        },
    ),
    "federation-app": ([ONE, ANY], {}),
    "check-site": ([ANY], FOLDER),
    "check-server": ([], FOLDER),
}
NODE_CONFIG = {
    "name": "north",
    "label-column": "outcome",
    "objective": "focal:2",
    "priority": 2,
    "price": 0.02,
    "bandwidth": 5,
    "speed": 200,
    "availability": 0.9,
    # Added by ac60215.
    "text-column": "note",
    "drop-columns": "bed",
    "category-columns": "ward",
    "min-category-rows": 10,
    "columns": "note,bed,ward,outcome",
    "encoding": "cp1251",
    "decimal-mark": "comma",
    "sheet": "patients",
    "label-map": "1,2:ill/0:well",
    "missing": "drop",
    "model-path": "base",
    "secure-aggregation": "false",
    "privacy": "sample",
    "max-epsilon": 8,
    "max-delta": 0.001,
    "scores": "test",
    "privacy-file": "granted.json",
    "light": "false",
}


def described(option):
    if option.required:
        return REQUIRED
    if option.multiple and not option.default:
        return REPEATED
    return FLAG if option.is_flag and not option.default else option.default


@pytest.mark.parametrize(("name", "released"), [*COMMANDS.items(), *ADDED_BY_AC60215.items()])
def test_a_command_takes_the_same_arguments_and_options(name, released):
    command = get_command(app)
    for word in name.split():
        command = command.get_command(None, word)
    old_arguments, old_options = released
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = {
        flag: described(each)
        for each in command.params
        if each.param_type_name == "option"
        for flag in each.opts
    }

    assert len(arguments) >= len(old_arguments)
    for argument, (count, required) in zip(arguments, old_arguments, strict=False):
        assert argument.nargs in (count, -1)
        assert argument.required <= required
    assert not any(added.required for added in arguments[len(old_arguments) :])
    assert old_options.keys() <= options.keys()
    kept = {flag: default for flag, default in old_options.items() if default != REQUIRED}
    assert {flag: options[flag] for flag in kept} == kept
    assert all(old_options.get(flag) == REQUIRED for flag in options if options[flag] == REQUIRED)


def test_the_module_is_the_command_and_bad_input_exits_with_one(tmp_path):
    command = [sys.executable, "-m", "fedmoo_app", "table", str(tmp_path / "absent.jsonl")]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: ")
    assert "absent.jsonl" in result.stderr


def test_run_trains_as_the_function_does(fedmoo, table, folder, tmp_path):
    fedmoo("run", "--engine", "local", config=table | {"output-dir": tmp_path})
    assert folder(tmp_path).summary["weights_sha256"] == fedmoo_app.run(table)["weights_sha256"]


@pytest.mark.parametrize("embedding", ["pca-tsne", "autoencoder", "none"])
def test_complexity_prints_the_same_fields(fedmoo, stored, embedding):
    options = ["--data-dir", stored / "data", "--label-column", "outcome", "--seed", 1, "--json"]
    printed = json.loads(fedmoo("complexity", "new-visits.csv", "--embedding", embedding, *options))
    assert (printed["classes"], printed["embedding"], printed["seed"]) == (3, embedding, 1)
    assert {"format", "dataset", "csg", "auls", "cmsauls"} <= printed.keys()


def test_federation_keys_writes_the_same_files(fedmoo, tmp_path):
    fedmoo("federation-keys", tmp_path, "--host", "127.0.0.1", "--site", "north")
    files = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*")}
    names = {"ca.crt", "ca.key", "server.crt", "server.key", "sites/north.key", "sites/north.pub"}
    assert names <= files


def test_a_site_takes_every_node_config_key(fedmoo, tmp_path):
    """Its data are absent, which is found only once its config has passed, and before Flower."""
    config = {"data-path": "absent.csv", **NODE_CONFIG}
    site = " ".join(f"{key}={value}" for key, value in config.items())
    with pytest.raises(fedmoo_app.FedmooError, match=r"north.*absent\.csv"):
        fedmoo("federation", "--site", site, f"output-dir={tmp_path}")
    with pytest.raises(fedmoo_app.FedmooError, match="colour"):
        fedmoo("federation", "--site", f"{site} colour=red", f"output-dir={tmp_path}")
