"""Results as Markdown tables, and the check that the contenders learnt alike."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from benchmarks.cases import TITLES, TOLERANCES, Case
from benchmarks.measure import Result

Results = Mapping[str, Result]
Row = Sequence[str]

# Five equal clients on two cores can keep them at most 83% busy.
_BUSY = 0.75
# What still counts as "does not grow".
_FLAT = 1.05
_SPEED_TARGETS = [
    ("w1/ray", "w1/flower", "W1 on Ray against stock Flower", 4.0),
    ("w1/local", "w1/pfl", "W1 local against pfl", 3.0),
    ("w1/local-1", "w1/pfl-1", "W1 local against pfl, one core each", 1.4),
    *(
        (f"{group}/{own}", f"{group}/{peer}", f"{group.upper()} {where} against {name}", 1.0)
        for group in ("w2", "w3")
        for own, where in (("ray", "on Ray"), ("local", "local"))
        for peer, name in (("flower", "stock Flower"), ("pfl", "pfl"))
    ),
]


def markdown(cases: Sequence[Case], results: Results) -> str:
    measured = [case for case in cases if case.name in results]
    sections = [
        *(_workload(group, measured, results) for group in TITLES),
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
            [[*cells, "yes" if met else "**no**"] for *cells, met in _targets(results)],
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
    return problems


def _timed(result: Result) -> list[float]:
    return list(result["seconds"][result["warm_up"] :])


def _median(result: Result) -> float:
    return statistics.median(_timed(result))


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
                "not seen" if busy is None else f"{busy:.2f} of {result['cores']}",
                f"{result['first_round_at']:.1f} s",
                f"{result['accuracy']:.3f}",
                f"{result['loss']:.3f}",
            ]
        )
    first = cases[0]
    note = (
        f"{first.rounds} rounds, the last {first.rounds - first.warm_up} timed. Accuracy starts at "
        f"{results[first.name]['initial_accuracy']:.3f} and may differ by {TOLERANCES[group]}.\n\n"
    )
    header = ["Contender", "Seconds a round", "Range", "Cores busy", "First round ends at"]
    return _table(TITLES[group], [*header, "Test accuracy", "Test loss"], rows, note)


def _scale_row(case: Case, result: Result) -> Row:
    lower, median, upper = statistics.quantiles(_timed(result), n=4)
    cells = [f"{median:.4f}", f"{lower:.4f} to {upper:.4f}", f"{result['first_round_at']:.1f} s"]
    return [case.label, str(case.rounds), *cells]


def _targets(results: Results) -> Iterator[tuple[str, str, str, bool]]:
    def have(*names: str) -> bool:
        return all(name in results for name in names)

    def growth(title: str, before: float, after: float) -> tuple[str, str, str, bool]:
        measured = f"{before:,.0f} to {after:,.0f} MB"
        return title, measured, f"at most {_FLAT} times", after <= _FLAT * before

    for own, peer, title, wanted in _SPEED_TARGETS:
        if have(own, peer):
            ratio = _median(results[peer]) / _median(results[own])
            yield title, f"{ratio:.2f} times as fast", f"above {wanted:g}", ratio > wanted
    for name, where in (("w1/ray", "on Ray"), ("w1/local", "local"), ("w1/local-1", "one core")):
        if have(name, coded := f"{name}-lattice"):
            ratio = _median(results[coded]) / _median(results[name])
            title = f"W1 under the lattice, {where}"
            yield title, f"{ratio:.2f} times as long", "at most 2", ratio <= 2
    for name in ("w2/ray", "w2/local", "w3/ray", "w3/local"):
        if "busy_cores" in results.get(name, {}):
            share = results[name]["busy_cores"] / results[name]["cores"]
            title = f"{name[:2].upper()} {name[3:].replace('ray', 'on Ray')}: cores busy"
            yield title, f"{share:.0%}", f"at least {_BUSY:.0%}", share >= _BUSY
    for engine in ("local", "ray"):
        few, many = f"scale/{engine}-1000", f"scale/{engine}-10000"
        if have(few, many):
            ratio = _median(results[many]) / _median(results[few])
            title = f"Ten times the clients, {engine}"
            yield f"{title}: a round", f"{ratio:.2f} times as long", "at most 1.2", ratio <= 1.2
            first = results[many]["first_round_at"]
            yield f"{title}: first round", f"{first:.1f} s", "within 30 s", first <= 30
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
