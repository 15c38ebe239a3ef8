"""Sites that do without torch."""

import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from harness import build_model
from three_sites import CONFIG

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.seeds import integer_seed
from fedmoo_app.flower import session, wire
from fedmoo_app.flower.messages import Greeting, ReplyMessage
from fedmoo_app.kernels.matching import match_architecture
from fedmoo_app.kernels.stacked import architecture_of
from fedmoo_app.tasks.networks.stacks import STACKS

pytestmark = pytest.mark.slow

CHOICES = {
    "optimizer": ["sgd", "adam", "adamw"],
    "criteria": ["l2:0.01", "proximal:0.1,l1", ""],
    "weight-decay": [0.0, 0.01],
    "clip-gradient": [0.0, 0.5],
    "schedule": ["constant", "cosine"],
    "local-steps": [0, 11],
    "codec": ["float32", "topk:0.3", "dither:4", "lattice"],
    "downlink-codec": ["float32", "dither:8", "lattice"],
    "aggregator": ["mean", "fednova", "yogi:0.001"],
    "selector": ["cost-aware", "oort", "cyclic"],
}


def light(sites):
    return [{**site, "light": True} for site in sites]


@pytest.mark.parametrize("shape", [(5,), (1, 8, 8), (3, 32, 27), (2, 100, 120)])
@pytest.mark.parametrize("name", STACKS)
def test_the_architecture_and_the_first_weights_are_those_of_the_torch_model(name, shape):
    shape = (4, 4, 5) if name == "lenet" and len(shape) == 1 else shape
    model, stack = build_model(name, shape, 3, seed=7), STACKS[name](shape, 3)
    assert architecture_of(stack, shape) == match_architecture(model, shape)
    expected = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    np.testing.assert_array_equal(stack.first_weights(integer_seed(7, "model")), expected)


@pytest.mark.parametrize("seed", range(10))
def test_light_sites_give_the_weights_and_scores_of_full_ones(
    make_grid, on_grid, sites, monkeypatch, seed
):
    rng = random.Random(seed)
    config = CONFIG | {key: rng.choice(values) for key, values in CHOICES.items()}
    config |= {"n-sc": 2, "eval-every": 2, "learning-rate": 0.02, "seed": seed}
    config["local-epochs"] = 1 if config["local-steps"] else 2
    ours = on_grid(make_grid(light(sites)), config)
    monkeypatch.setattr(session, "setting_that_needs_torch", lambda *_: "the test")
    full = on_grid(make_grid(sites), config)
    assert "without torch" in ours.log and "without torch" not in full.log
    for key in ("weights_sha256", "test", "validation", "importance", "calibration"):
        assert ours.summary[key] == full.summary[key]
    # A greeting names the reason for torch.
    own, other = (run.summary["cost"]["parts"] | {"greetings": 0} for run in (ours, full))
    assert own == other


@pytest.mark.parametrize(
    "needy", [{"correction": "scaffold"}, {"objectives": "focal:2"}, {"personalise": "ditto"}]
)
def test_a_light_site_names_what_would_need_torch(make_grid, on_grid, sites, needy):
    (value,) = needy.values()
    with pytest.raises(FedmooError, match=f"it is a light site, and .*={value} needs torch"):
        on_grid(make_grid(light(sites)), CONFIG | needy)


SITE_PROCESS = """
import pickle, sys
from flwr.app import Context, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity
from fedmoo_app.client_app import app
from fedmoo_app.flower import messages, wire
from fedmoo_app.launch import checks

TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
config, greeting, order = pickle.load(sys.stdin.buffer)
context = Context(1, 2, config, RecordDict(), {})
ask = lambda content, kind: app(Message(wire.pack(content), 2, kind), context).content
assert wire.unpack(messages.Introduction, ask(greeting, "query")).card
(reply,) = wire.unpack(messages.ReplyMessage, ask(order, "train")).replies
heavy = {"torch", "sklearn", "scipy", "ray", "xgboost", "deap", "matplotlib"}
# Of the planner, it loads only the declarations of its keys.
heavy |= {name for name in sys.modules if name.startswith("fedmoo_app.surrogate.")}
heavy.remove("fedmoo_app.surrogate.keys")
print(reply.update.tobytes().hex(), *heavy & set(sys.modules))
"""


def test_a_site_trains_without_torch_ray_or_the_planner(make_grid, on_grid, sites):
    grid = make_grid(light(sites))
    on_grid(grid, CONFIG | {"num-server-rounds": 1, "codec": "lattice"})
    (_, order), (reply,) = (
        grid.orders[0],
        wire.unpack(ReplyMessage, grid.received[3].content).replies,
    )
    briefing = order.briefing
    greeting = Greeting(code=briefing.code, settings=briefing.settings, wanted_scores=())
    given = pickle.dumps((light(sites)[0], greeting, order))
    said = subprocess.check_output([sys.executable, "-c", SITE_PROCESS], input=given)
    assert said.decode().split() == [reply.update.tobytes().hex()]
