"""The options with which data are read, from the task, the model and the user's keys."""

from dataclasses import dataclass

from fedmoo_app.records.conventions import USUAL_CONVENTIONS, Conventions
from fedmoo_app.records.schema import TargetKind
from fedmoo_app.records.table_keys import USUAL_KEYS, TableKeys


@dataclass(frozen=True)
class ReadOptions:
    input_kind: str = "auto"
    target_kind: TargetKind = "class"
    text_column: str = ""
    # Whether a lone table's cells may name images without their ending. On a real site that takes
    # the site's own `image-column`, or a server could reach the images that lie near its table.
    takes_image_ids: bool = True
    subject_column: str = ""
    drop_columns: str = ""
    keep_columns: str = ""
    # The model, if it brings its own preprocessing.
    pretrained: str = ""
    table: TableKeys = USUAL_KEYS
    category_columns: str = ""
    # The category columns that may look like identifiers. A real site chooses these itself.
    cleared_columns: str = ""
    min_category_rows: int = 0
    # A table's features, where all sites or an earlier run have fixed them.
    features: tuple[str, ...] = ()
    # The columns that the fairness criteria name, whether they are features or not.
    group_columns: tuple[str, ...] = ()
    # Under differential privacy no row may change how the others are read. Test rows are chosen
    # by their position, a row that cannot be used stays in the count, and a bad cell is a gap.
    is_private: bool = False
    # Whether the task takes NaN for a label that is unknown.
    masks_labels: bool = False
    # A simulation reads the rows of these sites apart from all the others.
    test_clients: str = ""
    reads_test_clients: bool = False
    conventions: Conventions = USUAL_CONVENTIONS


CLASSIFYING = ReadOptions()
