"""What trains of a pretrained model whose `trainable` is `auto`: as much as the bytes pay for.

It changes the model, so it is chosen before the rest of the plan.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from fedmoo_app.backends.build import blueprint_of
from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.data.clients.federation import Federation
from fedmoo_app.protocol.settings import CodecSettings, ModelSettings
from fedmoo_app.runs.clashes import is_guarded
from fedmoo_app.runs.inherited_keys import earlier_trainable
from fedmoo_app.settings import Settings
from fedmoo_app.tasks.build import build_task
from fedmoo_app.tasks.keys import FINE_TUNED
from fedmoo_app.tasks.networks.trainable import parse_trainable

# The samples that all clients together train on, at compute-limit=1.
_SAMPLES = 8192
# No client passes over its data more often than this in a round, or all of them in the run.
MOST_PASSES, _MOST_EPOCHS = 2, 8
# A smaller model trains all of its weights.
_LARGE = 1_000_000
_RANKS = (1, 2, 4, 8)
# For one download and one upload together. With fewer, a lower rank does better.
BITS = 5.0
# The times that a client trains which the rank must leave bytes for, and the fewest that are of
# any use. Privacy and masks need larger cohorts and fixed-length codes.
VISITS, FEWEST_VISITS, _GUARDED_VISITS, _GUARDED_BITS = 32, 6, 100, 12.0
# Those larger cohorts train on this many times the samples, in visits of at most these steps.
_GUARDED_FACTOR, GUARDED_STEPS, GUARDED_BATCH = 4, 8, 16


def most_samples(settings: Settings, federation: Federation) -> float:
    samples = min(_SAMPLES, _MOST_EPOCHS * int(federation.roster.sizes.sum()))
    return settings.compute_limit * samples * (_GUARDED_FACTOR if is_guarded(settings) else 1)


def with_adapter(settings: Settings, federation: Federation) -> Settings:
    if "trainable" not in settings.task_defaults:
        return settings
    return settings.updated({"trainable": _trainable(settings, federation)})


def trainable_of(state: Mapping[str, Tensor]) -> str:
    """What a run must train to start from this `state_dict`."""
    return next((f"lora:{len(each)}" for name, each in state.items() if ".lora_A." in name), "all")


def _trainable(settings: Settings, federation: Federation) -> str:
    is_token_task = settings.task in FINE_TUNED
    if settings.init_from:
        # Under any other choice, each client would have to be sent the whole changed base.
        earlier = earlier_trainable(settings)
        return earlier if parse_trainable(earlier).rank else "all"
    if is_token_task and not settings.megabytes:
        return settings.trainable
    task = build_task(settings.task, federation.schema)
    blueprint = replace(blueprint_of(settings.pick(ModelSettings), task), trainable="lora:1")
    frozen = head = each_rank = 0
    for name, tensor in blueprint.build().named_parameters():
        if ".lora_" in name:
            each_rank += tensor.numel()
        elif tensor.requires_grad:
            head += tensor.numel()
        else:
            frozen += tensor.numel()
    if settings.personalise.strip().lower() == "head":
        head = 0
    if frozen < _LARGE and not is_token_task:
        return "all"
    if not settings.megabytes:
        return settings.trainable
    visits, bits = _transfers(settings, federation)
    paid = 8 * settings.megabytes * MEGABYTE / bits
    if head and paid < FEWEST_VISITS * (head + each_rank):
        return "head"
    return f"lora:{max((r for r in _RANKS if visits * (head + r * each_rank) <= paid), default=1)}"


def _transfers(settings: Settings, federation: Federation) -> tuple[float, float]:
    """How often a client will train, and the bits of each weight's download and upload."""
    n_sc, rounds = settings.fixed_counts[1], settings.num_server_rounds
    is_planned = settings.scope == "all"
    visits: float = _GUARDED_VISITS if is_guarded(settings) else VISITS
    if not is_planned or "num-server-rounds" in settings.chosen_keys:
        visits = rounds * (n_sc or 2)
    else:
        each = MOST_PASSES * float(federation.roster.sizes.mean())
        each = min(each, GUARDED_STEPS * GUARDED_BATCH) if is_guarded(settings) else each
        visits = max(visits, math.ceil(most_samples(settings, federation) / each))
    codecs = settings.pick(CodecSettings)
    exact = sum(
        codec.strip() == "float32" and (key in settings.chosen_keys or not is_planned)
        for key, codec in (("codec", codecs.codec), ("downlink-codec", codecs.downlink_codec))
    )
    coded = _GUARDED_BITS if is_guarded(settings) else BITS
    return visits, 32 * exact + coded / 2 * (2 - exact)
