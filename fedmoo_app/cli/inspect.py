"""`fedmoo inspect`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from fedmoo_app.base.text import counted
from fedmoo_app.cli.arguments import AsJson, parse_pairs
from fedmoo_app.report.page import Bullets, Cell, Notice, Page, Paragraph, Part, Section, Table
from fedmoo_app.report.render.terminal import as_lines

_WIDTH = 100
_LATER = (
    "If a run without privacy is planned, a site also sends a few scores of how hard its data are "
    "to learn. During training it sends model updates, which are neither masked nor noised unless "
    "the run sets secure-aggregation or privacy. For evaluation it sends counts and the model's "
    "outputs, sorted and with their labels; in a private run it sends only noised counts by "
    "default. A site never sends its rows, and this command has sent nothing."
)


def inspect(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A site's file or folder.")],
    pairs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Node config, and task.", show_default=False),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show how DATA is read, and all that its site would disclose. It contacts no one."""
    config = parse_pairs(pairs)
    from fedmoo_app.runs import inspection

    found = inspection.inspect(data, config)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    sections = [Section("", [*_reading(site), *_disclosure(site)]) for site in found["sites"]]
    sections.append(Section("", [*map(Notice, found["warnings"]), Paragraph(_LATER)]))
    print("\n".join(as_lines(Page("", sections), _WIDTH)))


def _reading(site: dict[str, Any]) -> Iterator[Part]:
    card = site["disclosed"]
    yield Paragraph(
        f"Site {site['name']!r} has {site['training_samples']:,} samples for training and "
        f"validation, and {site['test_samples']:,} for testing."
    )
    least_rows, is_private = site["min_category_rows"], not card["has_statistics"]
    rows = [(each["name"], _how(each, least_rows, is_private)) for each in site["columns"]]
    rows += [(card["text_column"], "text; no word is disclosed")] * bool(card["text_column"])
    rows += [(name, "left out: it is in drop-columns") for name in site["dropped_columns"]]
    rows += [(site["label_column"], "the label")] * bool(site["label_column"])
    yield Table("columns", "", {"column": "", "read as": ""}, rows)


def _how(column: dict[str, Any], least_rows: int, is_private: bool) -> str:
    if column["reason"]:
        return f"left out, and stays on the site: {column['reason']}"
    if is_private:
        return "numbers or categories, depending on the noised statistics"
    count, hidden = column["categories"], column["undisclosed_categories"]
    kind = counted(count, "category", "categories") if count else "numbers"
    gaps = f", missing in {column['gaps']:,} of the training rows" if column["gaps"] else ""
    if not column["undisclosed_features"]:
        return kind + gaps
    what = f"{hidden:,} not disclosed" if count else "not disclosed"
    return f"{kind}{gaps}; {what}, as found in fewer than {least_rows} rows (min-category-rows)"


def _disclosure(site: dict[str, Any]) -> Iterator[Part]:
    yield Paragraph("Before training, the site would disclose:")
    yield Bullets(list(_disclosed(site)))
    card = site["disclosed"]
    if site["has_public_schema"] or not card["has_statistics"]:
        return
    if card["target_kind"] == "class":
        counts = list(zip(card["class_names"], card["label_counts"], strict=True))
        yield Table("classes", "", {"class": "", "training samples": ","}, counts)
    elif tags := card.get("tag_names"):
        yield Table("tags", "", {"tag": ""}, [[tag] for tag in tags])
    elif card["target_mean"]:
        yield _moments("target", card["target_names"], card["target_mean"], card["target_std"])
    if any(card["mean"]) or set(card["std"]) != {1} or card["feature_names"]:
        word = "feature" if len(card["input_shape"]) == 1 else "channel"
        yield _moments(word, card["feature_names"], card["mean"], card["std"])


def _disclosed(site: dict[str, Any]) -> Iterator[str]:
    card, least_rows = site["disclosed"], site["min_category_rows"]
    costs = "".join(f", {key} {value:g}" for key, value in card["costs"].items())
    yield f"its name, and its priority {card['priority']:g}{costs}"
    if site["has_public_schema"]:
        yield f"that it has {card['label_counts'][0]:,} training samples, and nothing else"
        return
    if inputs := [f"{each['name']} {tuple(each['shape'])}" for each in card.get("inputs", ())]:
        yield f"that a typical batch of two samples has the inputs {', '.join(inputs)}"
    else:
        yield f"that it has {card['input_kind']} inputs of shape {tuple(card['input_shape'])}"
    yield from (_exact if card["has_statistics"] else _private)(card, least_rows)


def _exact(card: dict[str, Any], least_rows: int) -> Iterator[str]:
    from fedmoo_app.report.disclosure import COLUMN_TERMS

    if held_out := card["held_out"]:
        yield "that it has {:,} validation and {:,} test samples".format(*held_out)
    if card["input_kind"] == "tokens":
        yield f"its highest token id, {card['vocabulary'] - 1:,}"
    for term, which in COLUMN_TERMS.items():
        if columns := [name for name, own in card["column_terms"].items() if own == term]:
            yield f"the {which}: {', '.join(columns)}"
    if copies := card["label_copies"]:
        yield f"that these columns repeat the label or give it away: {', '.join(copies)}"
    if coded := [entry.rpartition("=")[0] for entry in card["gap_codes"]]:
        yield f"which codes, such as 999, are outliers in these columns: {', '.join(coded)}"
    if card["unnamed"]:
        yield (
            f"that {card['unnamed']:,} training samples are in classes of fewer than "
            f"{least_rows} rows, which it does not name (min-category-rows)"
        )
    if card["target_kind"] != "class":
        yield (
            f"that it has {card['label_counts'][0]:,} training samples, with targets of shape "
            f"{tuple(card['target_shape'])}"
        )
        if card["target_levels"]:
            yield f"its highest target, {card['target_levels'] - 1:,}"
    yield "the figures below"


def _private(card: dict[str, Any], least_rows: int) -> Iterator[str]:
    yield f"that it has {card['label_counts'][0]:,} training samples"
    if names := [*card["feature_names"], *card["column_terms"], *card["target_names"]]:
        yield f"the names of its columns: {', '.join(dict.fromkeys(names))}"
    yield (
        "noised statistics, which use up a part of epsilon: how common its classes and categories "
        "are, and the range, mean and spread of its numbers. It names no class or category that "
        f"occurs in fewer than {least_rows} rows."
    )


def _moments(word: str, names: list[str], mean: list[float], std: list[float]) -> Table:
    rows: list[tuple[Cell, ...]] = list(
        zip(names or map(str, range(len(mean))), mean, std, strict=True)
    )
    return Table(f"{word}s", "", {word: "", "mean": ".4g", "standard deviation": ".4g"}, rows)
