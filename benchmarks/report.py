"""Results as Markdown tables, and the check that the contenders learnt alike."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence

from benchmarks.cases import (
    OTHER,
    PFL_SETUPS,
    TITLES,
    TOLERANCES,
    W6,
    W6_LEAST_ACCURACY,
    W6_TITLE,
    W6_TOLERANCE,
    Case,
)
from benchmarks.measure import Result

Results = Mapping[str, Result]
Row = Sequence[str]
# Its title, what was measured, what is wanted, and whether that is met.
_Target = tuple[str, str, str, bool]

# Five equal clients on two cores can keep them at most 83% busy.
_BUSY = 0.75
# What still counts as "does not grow".
_FLAT = 1.05
_PEERS = {"flower": "stock Flower", "pfl": "pfl", "pfl-1": "pfl, one core each"}
_OURS = {"ray": "on Ray", "local": "local", "local-1": "local"}
# How many times as fast, by workload, engine and peer.
_SPEED_TARGETS = {
    ("w1", "ray", "flower"): 4.0,
    ("w1", "local", "pfl"): 3.0,
    ("w1", "local-1", "pfl-1"): 1.4,
    **{("w2", own, peer): 1.0 for own in ("ray", "local") for peer in ("flower", "pfl")},
    ("w3", "ray", "pfl"): 1.3,
    ("w3", "ray", "flower"): 2.2,
    ("w3", "local", "pfl"): 2.0,
    ("w4", "local", "pfl"): 3.0,
    ("w4", "ray", "flower"): 3.0,
    ("w5", "local", "pfl"): 1.3,
}
# W1's share of the machine's rate on matrix products, and how much longer the lattice may take.
_SHARES_OF_LIMIT = {"local": 0.5, "ray": 0.25}
_LATTICE_FACTORS = {"ray": ("on Ray", 2.0), "local": ("local", 1.3), "local-1": ("one core", 2.0)}
_MOST_PRIVATE_MB = 2000
# W6's times in seconds. Two have a target, as a share of the time of release ac60215.
_PHASES: dict[str, Callable[[Result], float]] = {
    "Whole command": lambda run: run["total_seconds"],
    "Before round 1": lambda run: run["rounds_begin_at"],
    "Rounds": lambda run: run["rounds_end_at"] - run["rounds_begin_at"],
    "Report and exit": lambda run: run["total_seconds"] - run["rounds_end_at"],
}
_W6_TARGETS = {"Whole command": 0.65, "Before round 1": 0.5}


def markdown(cases: Sequence[Case], results: Results) -> str:
    measured = [case for case in cases if case.name in results]
    targets = [*_targets(results), *_against_the_other(measured, results)]
    sections = [
        *(_workload(group, measured, results) for group in TITLES),
        _table(
            W6_TITLE,
            ["Contender", "Seeds", *_PHASES, "Test accuracy", "MB"],
            [_command_row(case, results[case.name]) for case in measured if case.group == W6],
            "Times are medians in seconds, and accuracy and MB are means. Each has its range.\n\n",
        ),
        _table(
            "Scaling",
            ["Engine and pool", "Rounds", "Seconds a round", "Quartiles", "First round ends at"],
            [_scale_row(case, results[case.name]) for case in measured if case.group == "scale"],
        ),
        _table(
            "Memory in W1",
            ["Contender", "PSS of all processes", "Of which the training images"],
            [
                [case.label, f"{result['pss_mb']:,.0f} MB", f"{result['images_pss_mb']:,.0f} MB"]
                for case in measured
                if "pss_mb" in (result := results[case.name])
            ],
        ),
        _table(
            "Targets",
            ["Target", "Measured", "Wanted", "Met"],
            [[*cells, "yes" if met else "**no**"] for *cells, met in targets],
        ),
    ]
    return "\n".join(filter(None, sections))


def accuracy_problems(cases: Sequence[Case], results: Results) -> list[str]:
    problems = []
    for group, tolerance in TOLERANCES.items():
        own = {c.name: results[c.name] for c in cases if c.group == group and c.name in results}
        accuracies = {name: result["accuracy"] for name, result in own.items()}
        if own and max(accuracies.values()) - min(accuracies.values()) > tolerance:
            listed = ", ".join(f"{name} {value:.3f}" for name, value in accuracies.items())
            problems.append(f"Accuracies differ by more than {tolerance}: {listed}.")
        problems += [
            f"{name} ends no more accurate than it began."
            for name, result in own.items()
            if result["accuracy"] <= result["initial_accuracy"]
        ]
    return [*problems, *_w6_problems([c for c in cases if c.name in results], results)]


def _w6_problems(measured: Sequence[Case], results: Results) -> Iterator[str]:
    means = {}
    for case in (case for case in measured if case.group == W6):
        runs = results[case.name]["runs"]
        means[case.name] = statistics.mean(run["accuracy"] for run in runs)
        if (worst := min(run["accuracy"] for run in runs)) < W6_LEAST_ACCURACY:
            yield f"{case.name} has a run with an accuracy of {worst:.4f}."
        if (most := max(run["bytes"] for run in runs)) > case.config["budget-mb"] * 1e6:
            yield f"{case.name} has a run that sent {most:,} bytes, which is over its budget."
    if means and max(means.values()) - min(means.values()) > W6_TOLERANCE:
        listed = ", ".join(f"{name} {value:.4f}" for name, value in means.items())
        yield f"Accuracies differ by more than {W6_TOLERANCE}: {listed}."


def _timed(result: Result) -> list[float]:
    return list(result["seconds"][result["warm_up"] :])


def _median(result: Result) -> float:
    return statistics.median(_timed(result))


def _share_of_limit(name: str, results: Results) -> float:
    """The limit is the best that any workload found, as the machine's speed wavers."""
    limit = max(each.get("limit", 0) for each in results.values())
    cores, own = max(each.get("cores", 1) for each in results.values()), results[name]
    return float(own["operations"] / _median(own) / (limit * own["cores"] / cores))


def _fastest(group: str, peer: str, results: Results) -> str | None:
    """Of the peer's set-ups."""
    names = (f"{group}/{setup}" for setup in (PFL_SETUPS if peer == "pfl" else [peer]))
    return min(results.keys() & names, key=lambda name: _median(results[name]), default=None)


def _table(title: str, header: Row, rows: Sequence[Row], note: str = "") -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows)]
    return f"### {title}\n\n{note}{''.join(lines)}" if rows else ""


def _workload(group: str, measured: Sequence[Case], results: Results) -> str:
    cases = [case for case in measured if case.group == group]
    if not cases:
        return ""
    rows = []
    for case in cases:
        result = results[case.name]
        busy = result.get("busy_cores")
        rows.append(
            [
                case.label,
                f"{_median(result):.3f}",
                f"{min(_timed(result)):.3f} to {max(_timed(result)):.3f}",
                f"{_share_of_limit(case.name, results):.0%}",
                "not seen" if busy is None else f"{busy:.2f} of {result['cores']}",
                f"{result['first_round_at']:.1f} s",
                f"{result['accuracy']:.3f}",
                f"{result['loss']:.3f}",
            ]
        )
    first = cases[0]
    note = (
        f"{first.rounds} rounds of {results[first.name]['operations'] / 1e9:.0f} GFLOP, the last "
        f"{first.rounds - first.warm_up} timed. Accuracy starts at "
        f"{results[first.name]['initial_accuracy']:.3f} and may differ by {TOLERANCES[group]}.\n\n"
    )
    header = [
        "Contender",
        "Seconds a round",
        "Range",
        "Of the limit",
        "Cores busy",
        "First round ends at",
    ]
    return _table(TITLES[group], [*header, "Test accuracy", "Test loss"], rows, note)


def _command_row(case: Case, result: Result) -> Row:
    def cell(values: list[float], middle: Callable[[list[float]], float], style: str) -> str:
        return f"{middle(values):{style}} ({min(values):{style}} to {max(values):{style}})"

    runs = result["runs"]
    return [
        case.label,
        str(len(runs)),
        *(cell(list(map(phase, runs)), statistics.median, ".1f") for phase in _PHASES.values()),
        cell([run["accuracy"] for run in runs], statistics.mean, ".4f"),
        cell([run["bytes"] / 1e6 for run in runs], statistics.mean, ".3f"),
    ]


def _scale_row(case: Case, result: Result) -> Row:
    lower, median, upper = statistics.quantiles(_timed(result), n=4)
    cells = [f"{median:.4f}", f"{lower:.4f} to {upper:.4f}", f"{result['first_round_at']:.1f} s"]
    return [case.label, str(case.rounds), *cells]


def _against_the_other(measured: Sequence[Case], results: Results) -> Iterator[_Target]:
    for case in measured:
        if (name := case.name.removesuffix(OTHER)) == case.name or name not in results:
            continue
        own, other = results[name], results[case.name]
        if case.group != W6:
            ratio = _median(own) / _median(other)
            yield f"{name}: a round", f"{ratio:.2f} of the other's time", "at most 1", ratio <= 1
            continue
        for phase, most in _W6_TARGETS.items():
            now, then = (statistics.median(map(_PHASES[phase], e["runs"])) for e in (own, other))
            title, wanted = f"{name}: {phase.lower()}", f"at most {most} of ac60215's"
            yield title, f"{now / then:.2f} of the other's time", wanted, now <= most * then


def _targets(results: Results) -> Iterator[_Target]:
    def have(*names: str) -> bool:
        return all(name in results for name in names)

    def growth(title: str, before: float, after: float) -> _Target:
        measured = f"{before:,.0f} to {after:,.0f} MB"
        return title, measured, f"at most {_FLAT} times", after <= _FLAT * before

    for (group, engine, peer), wanted in _SPEED_TARGETS.items():
        if have(own := f"{group}/{engine}") and (rival := _fastest(group, peer, results)):
            ratio = _median(results[rival]) / _median(results[own])
            shares = " and ".join(f"{_share_of_limit(each, results):.0%}" for each in (own, rival))
            title = f"{group.upper()} {_OURS[engine]} against {_PEERS[peer]}"
            measured = f"{ratio:.2f} times as fast, at {shares} of the limit"
            yield title, measured, f"above {wanted:g}", ratio > wanted
    for engine, least in _SHARES_OF_LIMIT.items():
        if have(name := f"w1/{engine}"):
            share = _share_of_limit(name, results)
            best = max(each.get("limit", 0) for each in results.values())
            title, measured = (
                f"W1 {_OURS[engine]}, of the limit",
                f"{share:.0%} of {best / 1e9:.0f} GFLOP/s",
            )
            yield title, measured, f"at least {least:.0%}", share >= least
    for engine, (where, most) in _LATTICE_FACTORS.items():
        if have(name := f"w1/{engine}", coded := f"w1/{engine}-lattice"):
            ratio = _median(results[coded]) / _median(results[name])
            title = f"W1 under the lattice, {where}"
            yield title, f"{ratio:.2f} times as long", f"at most {most:g}", ratio <= most
    for name in ("w2/ray", "w2/local", "w3/ray", "w3/local"):
        if "busy_cores" in results.get(name, {}):
            share = results[name]["busy_cores"] / results[name]["cores"]
            title = f"{name[:2].upper()} {name[3:].replace('ray', 'on Ray')}: cores busy"
            yield title, f"{share:.0%}", f"at least {_BUSY:.0%}", share >= _BUSY
    for engine in ("local", "ray"):
        few, many = f"scale/{engine}-1000", f"scale/{engine}-100000"
        if have(few, many):
            ratio = _median(results[many]) / _median(results[few])
            title = f"100,000 clients, {engine}"
            yield f"{title}: a round", f"{ratio:.2f} times as long", "at most 1.2", ratio <= 1.2
            first = results[many]["first_round_at"]
            yield f"{title}: first round", f"{first:.1f} s", "within 30 s", first <= 30
            if engine == "local":
                private = results[many]["peak_private_mb"]
                met = private < _MOST_PRIVATE_MB
                yield f"{title}: memory besides the data", f"{private:,.0f} MB", "under 2 GB", met
    if all("pss_mb" in results.get(name, {}) for name in ("w1/local-1", "w1/local")):
        one, every = results["w1/local-1"], results["w1/local"]
        title = f"Data held once: PSS with 1 and {every['cores']} workers"
        yield growth(title, one["pss_mb"], every["pss_mb"])
    if have("scale/local-1000"):
        result = results["scale/local-1000"]
        settled = [row for row in result["private_mb"] if row[0] >= len(result["seconds"]) // 10]
        if len(settled) > 1:
            (first, before), (last, after) = settled[0], settled[-1]
            yield growth(f"Private memory at rounds {first} and {last}", before, after)
    if have("peak/10", "peak/80"):
        few_clients, many_clients = results["peak/10"], results["peak/80"]
        cohorts = f"{few_clients['config']['n-sc']} and {many_clients['config']['n-sc']}"
        title = f"Peak memory with `resnet18` at n_sc {cohorts}"
        yield growth(title, few_clients["peak_mb"], many_clients["peak_mb"])
    if have("help"):
        seconds = statistics.median(results["help"]["seconds"])
        yield "`fedmoo --help`", f"{seconds:.2f} s", "under 0.5 s", seconds < 0.5
