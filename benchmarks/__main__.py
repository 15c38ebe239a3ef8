"""`python -m benchmarks --cifar10 DATASET --mnist DATASET --sst2 DATASET`: measure, and print."""

import argparse
import importlib.metadata
import importlib.util
import json
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import report
from benchmarks.cases import (
    CIFAR10,
    MANY_DIGITS,
    MNIST,
    PFL_SETUPS,
    SMALL_CIFAR10,
    SST2,
    TOLERANCES,
    Case,
    Config,
    all_cases,
)
from benchmarks.measure import Result, help_seconds, measure
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically
from fedmoo_app.base.machine import usable_cores
from fedmoo_app.data.clients.federation import simulate
from fedmoo_app.data.loading import load_dataset, locate_dataset
from fedmoo_app.launch.stream import exit_on_sigterm
from fedmoo_app.runs.data_settings import data_settings
from fedmoo_app.settings import parse_settings

FORMAT = 1


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--cifar10", required=True, metavar="DATASET", help="a name or a path, as for `dataset`")
    add("--mnist", required=True, metavar="DATASET", help="the same for MNIST")
    add(
        "--sst2", metavar="DATASET", help="a table of `text` and `label`; W5 is left out without it"
    )
    add("--data-dir", default="", help="where datasets lie or are downloaded to")
    add("--only", nargs="+", metavar="CASE", help="such as w1, w3/local, '*/pfl', scale or help")
    add("--again", action="store_true", help="also measure what the results file already has")
    add("--quick", action="store_true", help="tiny sizes, to try the runners")
    add("--results", type=Path, help="default: results/benchmark.json, or benchmark-quick.json")
    return parser.parse_args()


def _chosen(cases: list[Case], patterns: list[str] | None) -> set[str]:
    if not patterns:
        return {"help", *(case.name for case in cases if case.by_default)}
    names, chosen = ["help", *(case.name for case in cases)], set()
    for pattern in patterns:
        found = {name for name in names if fnmatch(name, pattern) or name.startswith(f"{pattern}/")}
        if not found:
            raise FedmooError(f"--only {pattern} matches none of {', '.join(names)}.")
        chosen |= found
    return chosen


def _read(path: Path) -> dict[str, Result]:
    if not path.exists():
        return {}
    try:
        stored = json.loads(path.read_text())
        if stored["format"] == FORMAT:
            return dict(stored["results"])
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise FedmooError(f"{path} is no results file of format {FORMAT}. Name another with --results.")


def _write(path: Path, results: dict[str, Result]) -> None:
    write_atomically(path, f"{json.dumps({'format': FORMAT, 'results': results})}\n".encode())


def _with_dataset(config: Config, arguments: argparse.Namespace, results_folder: Path) -> Config:
    """Also decodes the dataset, so that no contender is timed doing that."""
    from benchmarks import task

    given = {CIFAR10: arguments.cifar10, SMALL_CIFAR10: arguments.cifar10, MNIST: arguments.mnist}
    given |= {MANY_DIGITS: arguments.mnist, SST2: arguments.sst2}
    data_dir = str(Path(arguments.data_dir).expanduser().absolute()) if arguments.data_dir else ""
    name = given[config["dataset"]]
    name = str(locate_dataset(name, data_dir) or name)
    if (kind := config["dataset"]) in (SMALL_CIFAR10, MANY_DIGITS):
        dataset, stem = load_dataset(name, data_dir), kind.partition(", ")[2].replace(" ", "-")
        path = results_folder / f"{stem}-{dataset.fingerprint[:12]}-{int(arguments.quick)}.npz"
        if kind == SMALL_CIFAR10 and not path.exists():
            task.cut_down(dataset, path, train=2560, test=64 if arguments.quick else 512)
        elif not path.exists():
            task.repeated(dataset, path, train=25_000 if arguments.quick else 500_000)
        name = str(path)
    config = config | {"dataset": name, "data-dir": data_dir}
    simulate(data_settings(parse_settings(config)))
    return config


def _run(case: Case, config: Config, by_group: dict[str, Result]) -> Result:
    from benchmarks import limit, task

    settings = parse_settings(config)
    with tempfile.TemporaryDirectory(prefix="fedmoo-benchmark-") as name:
        folder = Path(name).resolve()
        result = measure(case, config, folder)
        if case.group in TOLERANCES:
            if case.group not in by_group:
                by_group[case.group] = {
                    "initial_accuracy": task.scores(settings, None)["accuracy"],
                    "operations": task.operations_a_round(settings),
                    "limit": limit.operations_a_second(),
                }
            result |= by_group[case.group] | task.scores(settings, folder / "run" / task.MODEL_FILE)
    packages = ["torch", "flwr", "ray", *(["pfl"] if case.runner in PFL_SETUPS else [])]
    versions = {package: importlib.metadata.version(package) for package in packages}
    return result | {"config": case.config, "warm_up": case.warm_up, "versions": versions}


def main() -> int:
    arguments = _arguments()
    if sys.platform != "linux":
        raise FedmooError("The benchmark pins cores and reads /proc, so it needs Linux.")
    cases = [c for c in all_cases(arguments.quick) if arguments.sst2 or c.config["dataset"] != SST2]
    chosen = _chosen(cases, arguments.only)
    path = arguments.results or Path("results", f"benchmark{'-quick' * arguments.quick}.json")
    results = _read(path)
    if any(results[c.name]["config"] != c.config for c in cases if c.name in results):
        raise FedmooError(f"{path} holds results of other settings. Name another with --results.")
    due = chosen if arguments.again else chosen - results.keys()
    needs_pfl = any(case.runner in PFL_SETUPS and case.name in due for case in cases)
    if needs_pfl and not importlib.util.find_spec("pfl"):
        raise FedmooError("pfl is missing. Install it with: pip install -e '.[benchmark]'")

    if "help" in due:
        results["help"] = {"seconds": help_seconds(5)}
    _write(path, results)
    problems: list[str] = []
    by_group: dict[str, Result] = {}
    for case in (case for case in cases if case.name in due):
        config = _with_dataset(case.config, arguments, path.absolute().parent)
        print(f"{case.name} ... ", end="", file=sys.stderr, flush=True)
        try:
            results[case.name] = _run(case, config, by_group)
            print(f"{results[case.name]['total_seconds']:.0f} s", file=sys.stderr)
        except FedmooError as error:
            results.pop(case.name, None)
            problems.append(f"{case.name} failed.")
            print(error, file=sys.stderr)
        _write(path, results)

    versions = {k: v for result in results.values() for k, v in result.get("versions", {}).items()}
    print(", ".join([f"{usable_cores()} cores", *map(" ".join, versions.items())]) + ".\n")
    print(report.markdown(cases, results))
    if not arguments.quick:
        problems += report.accuracy_problems(cases, results)
    for problem in problems:
        print(f"Error: {problem}", file=sys.stderr)
    return int(bool(problems))


if __name__ == "__main__":
    exit_on_sigterm()
    try:
        sys.exit(main())
    except FedmooError as failure:
        sys.exit(f"Error: {failure}")
