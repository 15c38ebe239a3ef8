"""A site's own settings: its SuperNode's `--node-config`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.files import bare_name
from fedmoo_app.records.table_keys import DecimalMark, Missing

# Settings list sites between commas, and the log prints their names.
SITE_NAME = r"^[^,\x00-\x1f\x7f-\x9f]*$"


class SiteConfig(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        extra="forbid",
    )

    data_path: str = Field(min_length=1, examples=["/data/ward.csv"])
    name: str = Field("", max_length=100, pattern=SITE_NAME, examples=["north"])
    label_column: str = Field("", examples=["label"])
    text_column: str = Field("", examples=["note"])
    image_column: str = Field("", examples=["file"])
    subject_column: str = Field("", examples=["patient_id"])
    drop_columns: str = Field("", examples=["ward,bed"])
    category_columns: str = Field("", examples=["ward"])
    min_category_rows: int = Field(5, ge=0, examples=[10])
    columns: str = Field("", examples=["age,sex,label"])
    encoding: str = Field("", examples=["cp1251"])
    decimal_mark: DecimalMark | None = Field(None, examples=["comma"])
    sheet: str = Field("", examples=["patients"])
    label_map: str = Field("", examples=["1,2,3,4:ill/0:well"])
    missing: Missing | None = Field(None, examples=["drop"])
    missing_values: str = Field("", examples=["-999,unknown"])
    header_rows: int = Field(0, ge=0, le=20, examples=[2])
    model_path: str = Field("", examples=["/models/resnet18"])
    objective: str = Field("", examples=["focal:2"])
    secure_aggregation: bool = Field(False, examples=["true"])
    privacy: Literal["", "client", "sample"] = Field("", examples=["sample"])
    max_epsilon: float | None = Field(None, ge=0, examples=[8])
    max_delta: float = Field(1e-5, gt=0, examples=[1e-6])
    scores: Literal["all", "test", "none"] | None = Field(None, examples=["test"])
    privacy_file: str = Field("", examples=["/var/lib/fedmoo/privacy.json"])
    keep_finished_runs: int = Field(1, ge=1, examples=[10])
    light: bool = Field(False, examples=["true"])
    priority: float = Field(1.0, ge=1e-9, le=1e9, examples=[2])
    price: float | None = Field(None, ge=0, examples=[0.02])
    bandwidth: float | None = Field(None, gt=0, examples=[20])
    speed: float | None = Field(None, gt=0, examples=[500])
    availability: float | None = Field(None, gt=0, le=1, examples=[0.9])


def is_site(node_config: Mapping[str, object]) -> bool:
    """Any key but Flower's own marks a site, so that a misspelt `data-path` is an error."""
    return bool(_own_keys(node_config))


def parse_site_config(node_config: Mapping[str, object]) -> SiteConfig:
    examples = {field.alias: field.examples or [] for field in SiteConfig.model_fields.values()}
    try:
        return SiteConfig.model_validate({**_own_keys(node_config), "name": site_name(node_config)})
    except ValidationError as invalid:
        worst = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
        key = str(worst["loc"][0])
        if key not in examples:
            known = ", ".join(map(str, examples))
            raise FedmooError(f"{key} is no node-config key. The keys are {known}.") from None
        is_name = worst["type"] == "string_pattern_mismatch"
        problem = "may hold no comma or control character" if is_name else worst["msg"]
        raise SettingError(key, node_config.get(key, ""), problem, examples[key][0]) from None


def site_name(node_config: Mapping[str, object]) -> str:
    """Known even if the config is invalid, so that the error can name its site."""
    name = str(node_config.get("name", "")).strip()
    return name or bare_name(Path(str(node_config.get("data-path", "")))) or "unnamed"


def _own_keys(node_config: Mapping[str, object]) -> dict[str, object]:
    flower_keys = ("partition-id", "num-partitions")
    return {key: value for key, value in node_config.items() if key not in flower_keys}
