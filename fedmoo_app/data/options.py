"""What the task and the model ask of whoever reads the data."""

from dataclasses import dataclass

from fedmoo_app.records.schema import TargetKind


@dataclass(frozen=True)
class ReadOptions:
    input_kind: str = "auto"
    target_kind: TargetKind = "class"
    text_column: str = ""
    drop_columns: str = ""
    # The model, if it brings its own preprocessing.
    pretrained: str = ""


CLASSIFYING = ReadOptions()
