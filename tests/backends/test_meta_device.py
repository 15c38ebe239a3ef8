"""A host's whole work on a device that is not the CPU."""

import contextlib

import pytest
import torch
from harness import host_of
from meta_device import MetaGpu

from fedmoo_app.backends import devices
from fedmoo_app.backends.batched import Batched
from fedmoo_app.base.errors import SettingError
from fedmoo_app.client import host
from fedmoo_app.protocol.exchange import Request, Work
from fedmoo_app.protocol.protection import Noising
from fedmoo_app.runs.setup import set_up

pytestmark = pytest.mark.slow

_WEIGHTS = torch.ones(10)


def on_the_cpu(outputs, targets):
    return (outputs * _WEIGHTS).square().mean()


@pytest.fixture
def on_meta(settings_of, monkeypatch):
    """Returns how often one round waited for the device."""
    monkeypatch.setattr(host, "choose_device", lambda _: torch.device("meta"))

    def run(work=Work.TRAIN, together=True, **changes):
        settings = settings_of(**{"partition": "dirichlet:9", "batch_size": 200} | changes)
        setup = set_up(settings)
        digest, data = setup.model.frozen_digest, setup.federation.data
        with MetaGpu() as gpu:
            with contextlib.closing(host_of(settings, data)) as own:
                said = ["DP-SGD takes many samples at once"] * ("privacy" in changes)
                assert type(own.backend) is Batched and own.backend.passed_over == said
                digest, before = digest and own.backend.model.frozen_digest, gpu.waits
                asked = Request(1, setup.model.initial_weights, {0: work, 1: work}, {}, digest)
                if "privacy" in changes:
                    steps = changes["local_steps"]
                    asked = asked.including(Noising("", 1.0, True, 1.0, 0.1, steps, 1))
                replies = list(own.answer(asked))
            assert [(each.failure, each.update is None) for each in replies] == [("", False)] * 2
            assert own.backend.most_together > 1
        return gpu.waits - before

    return run


@pytest.mark.parametrize(
    "changes",
    [
        {"model": "user_code:normed", "criteria": "l2,l1,proximal", "clip_gradient": 1},
        {"model": "user_code:dropping", "optimizer": "adamw", "augment": "flip,crop"},
        {"trainable": "lora:2", "model": "mlp", "codec": "lattice", "momentum": 0.9},
        {"objectives": "class-weighted/focal:2", "criteria": "reference:1", "model": "mlp"},
        {"correction": "scaffold", "work": Work.TRAIN | Work.GRADIENT_NORM, "model": "mlp"},
        {"privacy": "sample", "epsilon": 8, "model": "user_code:dropping", "augment": "flip"},
    ],
    ids=str,
)
def test_no_tensor_stays_on_the_cpu_and_no_step_waits(on_meta, changes):
    assert on_meta(local_steps=1, **changes) == on_meta(local_steps=3, **changes)


def test_scores_are_taken_on_the_device(on_meta):
    work = Work.TRAIN | Work.OBJECTIVE | Work.VALIDATE | Work.TEST | Work.RMS_LOSS
    assert on_meta(work, model="mlp") > on_meta(model="mlp")


def test_a_users_objective_is_tried_where_it_will_run(on_meta, monkeypatch):
    monkeypatch.setattr("user_code.on_the_cpu", on_the_cpu, raising=False)
    with pytest.raises(SettingError, match=r"objectives=.*tensor on the CPU.*It ran on meta"):
        on_meta(objectives="user_code:on_the_cpu", model="mlp")


@pytest.mark.parametrize(
    ("faults", "chosen"), [(["no kernel image"], "cpu"), (["no kernel image", ""], "cuda:1")]
)
def test_auto_skips_a_gpu_that_torch_cannot_use(monkeypatch, faults, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: "" in faults)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(faults))
    monkeypatch.setattr(devices, "_fault_of", faults.__getitem__)
    torch.backends.cudnn.allow_tf32 = True
    torch.set_float32_matmul_precision("high")
    try:
        assert str(devices.choose_device("auto")) == chosen
        assert torch.backends.cudnn.allow_tf32 == (chosen == "cpu")
        assert torch.backends.cuda.matmul.allow_tf32 == (chosen == "cpu")
    finally:
        torch.set_float32_matmul_precision("highest")
    if chosen == "cpu":
        with pytest.raises(SettingError, match=r"cannot compute on GPU 0 \(no kernel image"):
            devices.choose_device("cuda")
