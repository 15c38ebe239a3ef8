"""`python -m benchmarks --cifar10 DATASET --mnist DATASET --sst2 DATASET`: measure, and print."""

import argparse
import importlib.metadata
import importlib.util
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import report
from benchmarks.cases import (
    CIFAR10,
    MANY_DIGITS,
    MNIST,
    OTHER,
    PFL_SETUPS,
    SMALL_CIFAR10,
    SST2,
    TOLERANCES,
    W6,
    Case,
    Config,
    all_cases,
    with_other_checkout,
)
from benchmarks.measure import Result, help_seconds, measure, measure_command
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically
from fedmoo_app.base.machine import usable_cores
from fedmoo_app.data.clients.federation import simulate
from fedmoo_app.data.loading import load_dataset, locate_dataset
from fedmoo_app.launch.stream import exit_on_sigterm
from fedmoo_app.runs.data_settings import data_settings
from fedmoo_app.settings import parse_settings

FORMAT = 1
_OPTIONS = {CIFAR10: "cifar10", SMALL_CIFAR10: "cifar10", MNIST: "mnist", MANY_DIGITS: "mnist"}
_OPTIONS |= {SST2: "sst2"}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--cifar10", metavar="DATASET", help="a name or a path, as for `dataset`")
    add("--mnist", metavar="DATASET", help="the same for MNIST")
    add(
        "--sst2", metavar="DATASET", help="a table of `text` and `label`; W5 is left out without it"
    )
    add("--data-dir", default="", help="where datasets lie or are downloaded to")
    add(
        "--only",
        nargs="+",
        metavar="CASE",
        help="such as w1, w3/local, '*/pfl', '*/fedmoo' (its cases in W1 to W6), scale or help",
    )
    add(
        "--against",
        type=Path,
        metavar="CHECKOUT",
        help="run fedmoo's cases with this checkout too, in alternation",
    )
    add("--repeats", type=int, default=5, help="W6's seeds (default: 5)")
    add("--again", action="store_true", help="also measure what the results file already has")
    add("--quick", action="store_true", help="tiny sizes, to try the runners")
    add("--results", type=Path, help="default: results/benchmark.json, or benchmark-quick.json")
    return parser.parse_args()


def _chosen(cases: list[Case], patterns: list[str] | None) -> set[str]:
    if not patterns:
        return {"help", *(case.name for case in cases if case.by_default)}
    spellings = {"help": ["help"]} | {case.name: list(_spellings(case)) for case in cases}
    chosen = set()
    for pattern in patterns:
        found = {name for name, own in spellings.items() if any(fnmatch(e, pattern) for e in own)}
        if not found:
            raise FedmooError(f"--only {pattern} matches none of {', '.join(spellings)}.")
        chosen |= found
    return chosen


def _spellings(case: Case) -> Iterator[str]:
    yield from (case.name, case.name.removesuffix(OTHER), case.group)
    if case.is_fedmoo and case.group in (*TOLERANCES, W6):
        yield f"{case.group}/fedmoo"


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

    data_dir = str(Path(arguments.data_dir).expanduser().absolute()) if arguments.data_dir else ""
    name = getattr(arguments, _OPTIONS[config["dataset"]])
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
    return result | _description(case)


def _run_commands(cases: list[Case], config: Config, repeats: int) -> dict[str, Result]:
    """They alternate, in an order that reverses with each seed, as the machine's speed drifts."""
    from benchmarks import task

    def once(case: Case, own: Config) -> Result:
        with tempfile.TemporaryDirectory(prefix="fedmoo-benchmark-") as name:
            folder = Path(name).resolve()
            result = measure_command(case, own, folder)
            return result | task.scores(parse_settings(config), folder / "run" / task.MODEL_FILE)

    # A short run fills each checkout's caches, and has Python compile its modules.
    for case in {case.checkout: replace(case, cold=False) for case in cases}.values():
        once(case, config | {"num-server-rounds": 2, "local-steps": 1})
    runs: dict[str, list[Result]] = {case.name: [] for case in cases}
    for seed in range(repeats):
        for case in cases[:: -1 if seed % 2 else 1]:
            runs[case.name].append(once(case, config | {"seed": seed}))
    return {case.name: {"runs": runs[case.name]} | _description(case) for case in cases}


def _description(case: Case) -> Result:
    packages = ["torch", "flwr", "ray", *(["pfl"] if case.runner in PFL_SETUPS else [])]
    versions = {package: importlib.metadata.version(package) for package in packages}
    own = {"checkout": str(case.checkout)} if case.name.endswith(OTHER) else {}
    return own | {"config": case.config, "warm_up": case.warm_up, "versions": versions}


def _cases(arguments: argparse.Namespace) -> list[Case]:
    cases = [c for c in all_cases(arguments.quick) if arguments.sst2 or c.config["dataset"] != SST2]
    if not (other := arguments.against):
        return cases
    if not (other / "fedmoo_app" / "__main__.py").is_file():
        raise FedmooError(f"--against {other} is no checkout of fedmoo.")
    return with_other_checkout(cases, other.resolve())


def _due(cases: list[Case], chosen: set[str], results: dict[str, Result]) -> set[str]:
    """A case and that of the other checkout are always measured together."""
    names = {case.name for case in cases}
    lacking = {name.removesuffix(OTHER) for name in chosen - results.keys()}
    return lacking | {name + OTHER for name in lacking} & names


def main() -> int:
    arguments = _arguments()
    if sys.platform != "linux":
        raise FedmooError("The benchmark pins cores and reads /proc, so it needs Linux.")
    if arguments.repeats < 1:
        raise FedmooError("--repeats must be 1 or more.")
    cases = _cases(arguments)
    chosen = _chosen(cases, arguments.only)
    path = arguments.results or Path("results", f"benchmark{'-quick' * arguments.quick}.json")
    results = _read(path)
    if any(results[c.name]["config"] != c.config for c in cases if c.name in results):
        raise FedmooError(f"{path} holds results of other settings. Name another with --results.")
    others = {each["checkout"] for each in results.values() if "checkout" in each}
    if arguments.against and others - {str(arguments.against.resolve())}:
        raise FedmooError(f"{path} compares with {min(others)}. Name another with --results.")
    due = _due(cases, chosen, {} if arguments.again else results)
    for option in {_OPTIONS[case.config["dataset"]] for case in cases if case.name in due}:
        if not getattr(arguments, option):
            raise FedmooError(f"These cases need --{option} DATASET.")
    needs_pfl = any(case.runner in PFL_SETUPS and case.name in due for case in cases)
    if needs_pfl and not importlib.util.find_spec("pfl"):
        raise FedmooError("pfl is missing. Install it with: pip install -e '.[benchmark]'")

    if "help" in due:
        results["help"] = {"seconds": help_seconds(5)}
    _write(path, results)
    problems: list[str] = []
    by_group: dict[str, Result] = {}
    batches = [[case] for case in cases if case.name in due and case.group != W6]
    batches += filter(None, [[case for case in cases if case.name in due and case.group == W6]])
    for batch in batches:
        first, names = batch[0], ", ".join(case.name for case in batch)
        config = _with_dataset(first.config, arguments, path.absolute().parent)
        print(f"{names} ... ", end="", file=sys.stderr, flush=True)
        start = time.perf_counter()
        try:
            if first.group == W6:
                results |= _run_commands(batch, config, arguments.repeats)
            else:
                results[first.name] = _run(first, config, by_group)
            print(f"{time.perf_counter() - start:.0f} s", file=sys.stderr)
        except FedmooError as error:
            for case in batch:
                results.pop(case.name, None)
            problems.append(f"{names} failed.")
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
