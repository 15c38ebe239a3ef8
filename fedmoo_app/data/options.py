"""What the task, the model and the user ask of whoever reads the data."""

from dataclasses import dataclass

from fedmoo_app.records.schema import TargetKind
from fedmoo_app.records.table_keys import USUAL_KEYS, TableKeys


@dataclass(frozen=True)
class ReadOptions:
    input_kind: str = "auto"
    target_kind: TargetKind = "class"
    text_column: str = ""
    drop_columns: str = ""
    # The model, if it brings its own preprocessing.
    pretrained: str = ""
    table: TableKeys = USUAL_KEYS
    category_columns: str = ""
    # Those of them that may even look identifying: on a real site, only the site's own choice.
    cleared_columns: str = ""
    min_category_rows: int = 0
    # A table's features, where all sites or an earlier run have fixed them.
    features: tuple[str, ...] = ()
    # Those that the fairness criteria name, whether they are features or not.
    group_columns: tuple[str, ...] = ()
    # Whether test rows are drawn without a look at the labels, so that no label moves other rows.
    splits_blindly: bool = False
    # For resuming a run that an earlier release began: see `records.checkpoint.EarlierRules`.
    has_first_rules: bool = False
    has_first_image_rules: bool = False


CLASSIFYING = ReadOptions()
