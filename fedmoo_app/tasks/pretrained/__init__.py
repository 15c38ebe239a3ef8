"""Models of timm and transformers, each behind its own preprocessing and with a new head."""

import torch

from fedmoo_app.data.model_names import ModelName
from fedmoo_app.records.conventions import Conventions
from fedmoo_app.records.schema import Schema
from fedmoo_app.tasks.pretrained import from_timm, from_transformers, token_models
from fedmoo_app.tasks.pretrained.base import Pretrained
from fedmoo_app.tasks.pretrained.memory import check_fits_in_memory


def load_pretrained(
    name: ModelName,
    schema: Schema,
    outputs: int,
    conventions: Conventions,
    may_pool: bool,
    use: str,
) -> Pretrained:
    """`use` is one of `memory.COPIES`."""
    with name.loading() as library, torch.random.fork_rng(devices=[]):
        if name.library == "hf":
            check_fits_in_memory(library, name, use)
        # Whatever the checkpoint lacks must not depend on the run.
        torch.default_generator.manual_seed(0)
        if name.library == "timm":
            model = from_timm.load(library, name, schema, outputs)
        elif schema.has_marks:
            model = token_models.load(library, name, schema, outputs)
        else:
            model = from_transformers.load(library, name, schema, outputs, conventions, may_pool)
        model.commit = name.commit()
        return model.train()
