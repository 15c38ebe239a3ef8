"""Models of timm and transformers, each behind its own preprocessing and with a new head."""

import torch

from fedmoo_app.data.model_names import ModelName
from fedmoo_app.records.conventions import Conventions
from fedmoo_app.records.schema import Schema
from fedmoo_app.tasks.pretrained import from_timm, from_transformers
from fedmoo_app.tasks.pretrained.base import Pretrained


def load_pretrained(
    name: ModelName, schema: Schema, outputs: int, conventions: Conventions, may_pool: bool
) -> Pretrained:
    with name.loading() as library, torch.random.fork_rng(devices=[]):
        # Whatever the checkpoint lacks must not depend on the run.
        torch.default_generator.manual_seed(0)
        if name.library == "timm":
            model = from_timm.load(library, name, schema, outputs)
        else:
            model = from_transformers.load(library, name, schema, outputs, conventions, may_pool)
        model.commit = name.commit()
        return model.train()
