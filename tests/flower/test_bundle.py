"""The checkout as a Flower app. Nothing is published."""

import io
import shutil
import tomllib
import zipfile
from pathlib import Path

from flwr.cli.app_cmd.publish import _collect_file_paths, _validate_description, _validate_files
from flwr.cli.build import build_fab_from_disk
from flwr.cli.config_utils import load_and_validate
from typer.testing import CliRunner

from fedmoo_app.cli.main import app as commands
from fedmoo_app.flower.fingerprint import code_fingerprint

ROOT = Path(__file__).parents[2]
LEFT_OUT = shutil.ignore_patterns(".venv", ".git", "__pycache__", ".*_cache", ".hypothesis")


def test_the_app_passes_the_local_checks_of_publishing_and_builds_from_those_files(tmp_path):
    app = shutil.copytree(ROOT, tmp_path / "fedmoo", ignore=LEFT_OUT)
    config, _ = load_and_validate(app / "pyproject.toml", check_module=False)
    _validate_description(config["project"]["description"])
    files = _collect_file_paths(app)
    _validate_files(files)
    for path in {each for each in app.rglob("*") if each.is_file()} - set(files):
        path.unlink()
    assert "fedmoo_app/surrogate/paper/packed-points.json" in bundle(app).namelist()


def test_the_version_is_the_fingerprint_that_sites_compare():
    said = CliRunner().invoke(commands, ["--version"])
    assert (said.exit_code, said.output) == (0, f"fedmoo, code {code_fingerprint()}\n")


def bundle(app):
    return zipfile.ZipFile(io.BytesIO(build_fab_from_disk(app)))


def test_a_users_modules_in_the_apps_folder_travel_and_their_data_do_not(tmp_path):
    shutil.copytree(ROOT / "fedmoo_app", tmp_path / "app" / "fedmoo_app", ignore=LEFT_OUT)
    shutil.copy(ROOT / "pyproject.toml", tmp_path / "app")
    for name in ("mine.py", "ours/models.py", "patients.json", ".venv/lib/other.py"):
        (tmp_path / "app" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "app" / name).write_text("{}")
    bundle(tmp_path / "app").extractall(tmp_path / "node")
    arrived = {each.name for each in (tmp_path / "node").rglob("*")}
    assert {"mine.py", "ours"} < arrived and not {"patients.json", "other.py"} & arrived
    assert code_fingerprint(tmp_path / "node" / "fedmoo_app") == code_fingerprint()


def test_the_light_package_asks_for_the_same_versions_and_none_of_the_heavy_ones():
    full, light = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "light")
    )
    assert (light["version"], light["scripts"]) == (full["version"], full["scripts"])
    assert set(light["dependencies"]) < {
        each.replace("[simulation]", "") for each in full["dependencies"]
    }
    assert not any(
        each.startswith(("torch", "scikit", "xgboost")) for each in light["dependencies"]
    )
