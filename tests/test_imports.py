"""What the layers' contract cannot say: who may use a heavy library, or the whole settings."""

import ast
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

import fedmoo_app

BELOW_RUNS = [
    *("server", "client", "surrogate", "report", "backends", "strategies", "kernels"),
    *("stages", "protocol", "tasks", "data"),
]


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("fedmoo_app", include_external_packages=True, cache_dir=None)


@pytest.mark.parametrize(
    ("packages", "libraries"),
    [
        (["runs", "settings", *BELOW_RUNS, "records", "base"], ["flwr", "ray"]),
        (["protocol", "records", "base"], ["torch"]),
        (["client_app"], ["deap", "matplotlib", "ray", "xgboost"]),
    ],
)
def test_heavy_libraries_stay_where_they_are_needed(graph, packages, libraries):
    chains = [
        graph.find_shortest_chain(f"fedmoo_app.{package}", library, as_packages=True)
        for package in packages
        for library in libraries
        if library in graph.modules
    ]
    assert chains and not any(chains), [chain for chain in chains if chain]


def test_settings_stages_and_reports_load_without_torch():
    """The stages name torch's types, and import it only in the hooks that need it."""
    code = """
import pkgutil, sys
sys.modules["torch"] = None
import fedmoo_app.report, fedmoo_app.settings
for each in pkgutil.walk_packages(fedmoo_app.report.__path__, "fedmoo_app.report."):
    __import__(each.name)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("package", BELOW_RUNS)
def test_no_part_is_given_the_whole_settings(package):
    for file in Path(fedmoo_app.__file__).parent.joinpath(package).rglob("*.py"):
        imports = [
            n for n in ast.walk(ast.parse(file.read_bytes())) if isinstance(n, ast.ImportFrom)
        ]
        names = {a.name for n in imports if n.module == "fedmoo_app.settings" for a in n.names}
        # The report reads the keys' declarations.
        assert names <= {"all_keys"}, file


def test_flower_can_be_started_before_torch_is_imported():
    modules = ("launch.api", "launch.engine", "launch.progress_bar", "runs.arrays", "runs.paths")
    code = "import sys; sys.modules['torch'] = None"
    code += "".join(f"; import fedmoo_app.{each}" for each in modules)
    subprocess.run([sys.executable, "-c", code], check=True)
