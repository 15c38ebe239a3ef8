"""The stored points of thousandth.toml against full participation with the same seeds.

python experiments/thousandth_table.py
"""

import statistics
from collections import defaultdict

from standard_case import HERE, full_accuracy, full_bytes, spread

from fedmoo_app.records.point_log import read_log

PARTITIONS, PERCENTS = ("iid", "dirichlet:0.3"), (0.1, 0.03)


def main():
    full, kept, largest = full_accuracy(), defaultdict(list), defaultdict(float)
    for point in read_log(HERE / "results" / "thousandth.jsonl"):
        name, settings, whole = point["dataset"], point["settings"], full_bytes(point["parameters"])
        percent, partition = round(1e8 * settings["budget-mb"] / whole, 2), settings["partition"]
        reference = full[name, partition][point["seed"]]
        kept[name, partition, percent].append(100 * point["test"]["accuracy"] / reference)
        largest[percent] = max(largest[percent], 100 * point["cost"]["total_bytes"] / whole)
    names, summaries = (
        sorted({name for name, *_ in kept}),
        {"median": statistics.median, "least": min},
    )
    for name in names:
        cells = [name]
        for partition in PARTITIONS:
            cells.append(spread(full[name, partition].values()))
            cells += [spread(kept[name, partition, percent], 1) for percent in PERCENTS]
        print(f"| {' | '.join(cells)} |")
    for title, summary in summaries.items():
        cells = [title]
        for partition in PARTITIONS:
            cells.append("")
            for percent in PERCENTS:
                means = [statistics.fmean(kept[name, partition, percent]) for name in names]
                cells.append(f"{summary(means):.1f}")
        print(f"| {' | '.join(cells)} |")
    print("The most that a run spent, in percent:", dict(largest))


if __name__ == "__main__":
    main()
