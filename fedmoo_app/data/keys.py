"""The run-config keys that say which data are read, and which client holds which samples."""

from typing import Literal

from fedmoo_app.base.keys import Keys, Topic, When, key


class DatasetKeys(Keys):
    topic = Topic.DATA

    dataset: str = key(
        "digits",
        "The data to learn from are `digits`, `mnist`, `fashion-mnist`, `cifar10`, `svhn`, "
        "`stl10`, `hf:NAME`, a path, or `module:function`.",
        min_length=1,
        resume="checked",
        needs=When.SIMULATED,
        names_code=True,
        guesses="data data-path path file csv",
    )
    data_dir: str = key(
        "",
        "Named datasets are found in this folder, or downloaded to it. "
        "Empty means `~/.fedmoo/data`.",
        resume="free",
        local=True,
        path=True,
    )
    input_kind: Literal["auto", "image", "table", "signal", "volume", "tokens", "raw"] = key(
        "auto",
        "The inputs are read as `image`, `table`, `signal`, `volume`, `tokens` or `raw`. "
        "With `auto`, the data decide.",
        inspected=True,
    )
    schema_from: str = key(
        "",
        "The run takes its classes, categories and scaling from the public dataset at this path.",
        path=True,
        inspected=True,
    )


class ColumnKeys(Keys):
    topic = Topic.DATA

    label_column: str = key(
        "label",
        "This column of a table holds the target. Separate several targets with commas.",
        guesses="target label target-column outcome",
    )
    text_column: str = key(
        "",
        "This column of a table holds the text to learn from. Separate the columns of a pair of "
        "texts with a comma.",
    )
    subject_column: str = key(
        "",
        "This column says which subject, such as a patient, each row belongs to. Empty means an "
        "identifier whose values repeat, and `none` means that all rows are independent.",
    )
    keep_columns: str = key(
        "",
        "These comma-separated columns are [read as written](tables.md#columns), and stay "
        "features even if they seem to repeat the label.",
    )
    drop_columns: str = key("", "These comma-separated columns are not used as features.")
    category_columns: str = key(
        "", "These comma-separated columns are categorical, whatever their values look like."
    )
    min_category_rows: int = key(
        0,
        "A category or class is left out if every site has fewer training rows of it than this. "
        "A real site's own minimum also applies.",
        ge=0,
    )


class PartitionKeys(Keys):
    topic = Topic.DATA

    partition: str = key(
        "iid",
        "The samples are split among simulated clients by `iid`, `dirichlet:ALPHA`, "
        "`labels:2,8/4,9`, `site`, `site:COLUMN` or `flwr:NAME`.",
        needs=When.SIMULATED,
        inspected=True,
        guesses="split alpha partitioner",
    )
    num_partitions: int = key(
        20,
        "This is the number of simulated clients, P.",
        ge=1,
        needs=When.PARTITIONED,
        guesses="clients num-clients n-clients total-clients num-supernodes",
    )
    samples_per_client: int = key(
        0,
        "Each client trains on at most this many samples, D_c, or this many subjects where "
        "`privacy=sample` protects subjects. 0 means no limit.",
        ge=0,
        inspected=True,
    )
    validation_fraction: float = key(
        0.1,
        "Each client holds out this fraction of its samples for validation. With `auto` it is "
        "0.1, but 0 for `model=linear` unless another key needs validation samples.",
        derived=True,
        ge=0,
        lt=1,
        inspected=True,
    )


class ClientKeys(Keys):
    topic = Topic.TRAINING

    objectives: str = key(
        "cross-entropy",
        "A client's loss is `cross-entropy`, `class-weighted`, `focal:GAMMA` or "
        "`module:function`. Separate the losses of different clients with slashes.",
        names_code=True,
    )
    priorities: str = key(
        "1",
        "A client's priority multiplies its weight in the average. Separate the priorities of "
        "different clients with slashes.",
    )
