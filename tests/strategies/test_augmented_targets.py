import numpy as np
import pytest
import torch

from fedmoo_app import SettingError
from fedmoo_app.records.schema import Schema
from fedmoo_app.strategies.augmentation import Augmentation
from fedmoo_app.tasks.networks.calling import NamedTensors

SIGNALS = torch.arange(16.0).expand(30, 16)[..., None]


def cropped(y, crops_real_targets=False):
    batch = NamedTensors.of_dense(SIGNALS), y
    x, y = Augmentation("crop", crops_real_targets)(batch, np.random.default_rng(0))
    return x.dense, y


def schema(input_shape, target_shape, target_kind):
    count = target_shape[0] if len(target_shape) == 1 else 1
    return Schema(
        input_kind="signal" if len(input_shape) == 2 else "image",
        input_shape=input_shape,
        mean=(0.0,),
        std=(1.0,),
        target_kind=target_kind,
        target_shape=target_shape,
        target_mean=(0.0,) * count,
        target_std=(1.0,) * count,
    )


@pytest.mark.parametrize("shape", [(15,), (16,), (17,), (2, 16), (16, 2)])
def test_a_forecast_stays_whatever_its_length(shape):
    y = torch.rand(30, *shape)
    x, kept = cropped(y)
    assert kept.equal(y) and not x.equal(SIGNALS)


def test_a_signals_mask_moves_and_so_do_real_values_where_a_stored_run_moved_them():
    for x, y in (cropped(SIGNALS[..., 0].long()), cropped(SIGNALS[..., 0], True)):
        assert not x.equal(SIGNALS) and y.float().equal(x[..., 0])


@pytest.mark.parametrize(
    ("described", "message"),
    [
        (schema((1, 16), (16,), "real"), "may be a forecast"),
        (schema((1, 16), (16, 2), "flag"), "may be a forecast"),
        (schema((1, 8, 8), (4, 4), "whole"), "a map of another size"),
        (schema((1, 8, 8), (5, 2), "real"), "may be points"),
    ],
)
def test_targets_that_may_have_to_move_but_would_not_are_refused(described, message):
    with pytest.raises(SettingError, match=message):
        Augmentation("crop").check_suits(described)
