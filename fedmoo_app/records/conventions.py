"""The ways in which a stored run or model departs from a new one, and their migration.

This is the only module that knows what each release did. Where an ordinary key can reproduce a
release's behaviour, the migration sets that key instead of a convention.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import model_serializer

from fedmoo_app.records.base import Config, Record


class Conventions(Record):
    """A new run has none of these. A resumed run and a saved model keep the ones they have."""

    # Cells and labels are taken as written. Spellings are not merged, codes for missing values
    # are numbers, and no column is left out for repeating the label or for numbering people.
    literal_values: bool = False
    # Layouts are not detected: a header has one row, and no table lists image files. In a folder,
    # only text tables, workbooks and parquet files count. UTF-16 needs no byte-order mark.
    plain_layout: bool = False
    # Columns of dates and names are features.
    keeps_identifiers: bool = False
    # A column of few codes, such as admission_type_id, is left out as an identifier.
    withholds_codes: bool = False
    # A Dataset's pair has its target last, and a tuple as its input is stacked into one array.
    plain_pairs: bool = False
    # Images inside parquet are not rotated, rescaled, shrunk or composited on white.
    unadjusted_images: bool = False
    # A multilabel row is dropped if any of its labels is blank.
    needs_all_labels: bool = False
    # Excluded clients and rare classes count towards the schema.
    unfiltered_schema: bool = False
    # A site's `drop-columns` replaces the run's list, and does not add to it.
    site_drops_alone: bool = False
    # `init-from` takes its file as it is, without the shared model beside a client's file.
    plain_init_from: bool = False
    # Data or a model that are probably mistaken, such as sites in different units, are accepted.
    lenient: bool = False

    # A private run reads its data like any other run, and so its schema has no noise.
    exact_schema: bool = False
    # Test rows are drawn without regard to their labels.
    unstratified_split: bool = False
    # A private run samples its clients in the same way, whether or not they keep state.
    samples_despite_state: bool = False

    # Only layers that are called count as the head or use their adapters, not those whose weights
    # another layer reads.
    called_layers_only: bool = False
    # In a pretrained model without a separate body, every child with parameters is the head.
    head_is_all_children: bool = False
    # A sentence encoder pools by its first token if configured so, and otherwise by the mean.
    first_or_mean_pooling: bool = False
    # Texts are padded on the right, and a model without a padding token uses its end token.
    plain_padding: bool = False
    # Cropping a signal also moves real-valued targets of its length.
    crops_real_targets: bool = False

    @model_serializer
    def _only_those_in_force(self) -> dict[str, bool]:
        return {name: True for name, is_on in self if is_on}


USUAL_CONVENTIONS = Conventions()

# Only runs that began with b08c6fd have these two, and ac60215 stored them under other names.
_FLAGS = {"keeps_identifiers": "has_first_rules", "unadjusted_images": "has_first_image_rules"}
_OF_AC60215 = (
    *("literal_values", "plain_layout", "needs_all_labels", "unfiltered_schema"),
    *("site_drops_alone", "plain_init_from", "lenient", "exact_schema", "samples_despite_state"),
    *("called_layers_only", "head_is_all_children", "first_or_mean_pooling", "plain_padding"),
    *("crops_real_targets", "withholds_codes", "plain_pairs"),
)


def migrated_checkpoint(state: Mapping[str, Any]) -> dict[str, Any]:
    """Adds `conventions` and `implied_keys` to the state of a checkpoint that lacks them."""
    rest = {key: value for key, value in state.items() if not key.startswith("has_")}
    if "conventions" in state or state.get("has_second_rules") is False:
        return rest
    privacy = state["config"].get("privacy")
    conventions = dict.fromkeys(_OF_AC60215, True) | {"unstratified_split": privacy == "sample"}
    conventions |= {name: state.get(flag, True) for name, flag in _FLAGS.items()}
    keys: Config = {"subject-column": "none"} | ({"exact-scores": True} if privacy else {})
    keys |= {"ledger": "payload"}
    # A pilot then ran before the first round, and raced no rates.
    keys |= {"pilot": False} if state["config"].get("pilot") else {}
    config = state["config"] | keys
    return rest | {"conventions": conventions, "implied_keys": keys, "config": config}


def migrated_description(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Adds `conventions` to a model's description of format 1 (b08c6fd) or 2 (ac60215)."""
    if stored.get("format") not in (1, 2):
        return dict(stored)
    conventions = dict.fromkeys(_OF_AC60215, True) | {"unadjusted_images": stored["format"] == 1}
    return {"conventions": conventions, **stored}
