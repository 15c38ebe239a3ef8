"""`fedmoo inspect`."""

import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer

from fedmoo_app.base.text import plain
from fedmoo_app.cli.arguments import AsJson, parse_pairs

_TERMS = {
    "withheld": "it keeps these columns to itself",
    "unused": "it names no category of",
    "empty": "it has too few values of",
    "cleared": "it has itself listed as categories",
}
_LATER = (
    "If a run without privacy is planned, a site also sends a few scores of how hard its data are. "
    "In training it sends model updates, which are neither masked nor noised unless the run sets "
    "secure-aggregation or privacy. To be scored, it sends counts and the model's outputs, sorted "
    "and with their labels; under privacy, by default, only noised counts. It sends no rows. "
    "Nothing was sent now."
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
    lines = [line for site in found["sites"] for line in (*_reading(site), *_disclosure(site))]
    lines += [f"Warning: {warning}" for warning in found["warnings"]]
    print(re.sub("\n{3,}", "\n\n", "\n".join(map(plain, [*lines, *textwrap.wrap(_LATER, 100)]))))


def _reading(site: dict[str, Any]) -> Iterator[str]:
    card = site["disclosed"]
    yield (
        f"Site {site['name']!r} has {site['training_samples']:,} samples for training and "
        f"validation, and {site['test_samples']:,} for testing."
    )
    least_rows, is_private = site["min_category_rows"], not card["has_statistics"]
    rows = [(each["name"], _how(each, least_rows, is_private)) for each in site["columns"]]
    rows += [(card["text_column"], "text; no word is disclosed")] * bool(card["text_column"])
    rows += [(name, "left out: in drop-columns") for name in site["dropped_columns"]]
    rows += [(site["label_column"], "the label")] * bool(site["label_column"])
    yield from _table(("column", "read as"), rows) if rows else ()


def _how(column: dict[str, Any], least_rows: int, is_private: bool) -> str:
    if column["reason"]:
        return f"left out, and stays on the site: {column['reason']}"
    if is_private:
        return "numbers or categories, as the noised statistics show"
    count, hidden = column["categories"], column["undisclosed_categories"]
    kind = f"{count:,} categor{'y' if count == 1 else 'ies'}" if count else "numbers"
    gaps = f", missing in {column['gaps']:,} of the training rows" if column["gaps"] else ""
    if not column["undisclosed_features"]:
        return kind + gaps
    what = f"{hidden:,} not disclosed" if count else "not disclosed"
    return f"{kind}{gaps}; {what}, for fewer than {least_rows} rows (min-category-rows)"


def _disclosure(site: dict[str, Any]) -> Iterator[str]:
    card = site["disclosed"]
    costs = "".join(f", {key} {value:g}" for key, value in card["costs"].items())
    yield "Before training it would disclose:"
    yield f"  its name, and priority {card['priority']:g}{costs}"
    if site["has_public_schema"]:
        yield from (f"  {card['label_counts'][0]:,} training samples, and nothing else", "")
        return
    yield f"  {card['input_kind']} inputs of shape {tuple(card['input_shape'])}"
    if not card["has_statistics"]:
        yield from _private_disclosure(card, site["min_category_rows"])
        return
    if card["input_kind"] == "tokens":
        yield f"  its highest token id, {card['vocabulary'] - 1:,}"
    for term, words in _TERMS.items():
        if columns := [name for name, own in card["column_terms"].items() if own == term]:
            yield f"  that {words}: {', '.join(columns)}"
    if copies := card["label_copies"]:
        yield f"  that these columns repeat the label or give it away: {', '.join(copies)}"
    if coded := [entry.rpartition("=")[0] for entry in card["gap_codes"]]:
        yield f"  which codes, such as 999, lie far outside these columns: {', '.join(coded)}"
    counts = [f"{count:,}" for count in card["label_counts"]]
    if card["unnamed"]:
        yield (
            f"  that {card['unnamed']:,} training samples are in classes of fewer than "
            f"{site['min_category_rows']} rows, which it does not name (min-category-rows)"
        )
    if card["target_kind"] == "class":
        yield from _table(
            ("class", "training samples"), [*zip(card["class_names"], counts, strict=True)]
        )
    else:
        yield f"  {counts[0]} training samples, with targets of shape {tuple(card['target_shape'])}"
        if card["target_levels"]:
            yield f"  its highest target, {card['target_levels'] - 1:,}"
        yield from _moments("target", card["target_names"], card["target_mean"], card["target_std"])
    if any(card["mean"]) or set(card["std"]) != {1} or card["feature_names"]:
        word = "feature" if len(card["input_shape"]) == 1 else "channel"
        yield from _moments(word, card["feature_names"], card["mean"], card["std"])
    yield ""


def _private_disclosure(card: dict[str, Any], least_rows: int) -> Iterator[str]:
    yield f"  that it has {card['label_counts'][0]:,} training samples"
    if names := [*card["feature_names"], *card["column_terms"], *card["target_names"]]:
        yield f"  the names of its columns: {', '.join(dict.fromkeys(names))}"
    yield from textwrap.wrap(
        "bounded statistics, which are noised and paid for out of epsilon: how common its classes "
        "and categories are, and the range, mean and spread of its numbers. It names no class or "
        f"category that fewer than {least_rows} rows have.",
        100,
        initial_indent="  ",
        subsequent_indent="  ",
    )
    yield ""


def _moments(word: str, names: list[str], mean: list[float], std: list[float]) -> Iterator[str]:
    rows = zip(names or map(str, range(len(mean))), mean, std, strict=True)
    return _table((word, "mean", "deviation"), [(n, f"{m:.4g}", f"{s:.4g}") for n, m, s in rows])


def _table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> Iterator[str]:
    widths = [min(40, max(map(len, column))) for column in zip(header, *rows, strict=True)]
    yield ""
    for row in (header, *rows):
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
    yield ""
