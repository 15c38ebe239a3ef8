"""Helpers on spare cores: when they are sent for, and that they never get in the way."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.machine import with_spare_cores
from fedmoo_app.kernels import team
from fedmoo_app.kernels.runtime import CompiledNetwork
from fedmoo_app.kernels.stacked import architecture_of
from fedmoo_app.protocol.descent import Descent, Stretch
from fedmoo_app.tasks.networks.stacks import STACKS

SHAPE = (1, 28, 28)


class Client:
    def __init__(self):
        stack, rng = STACKS["cnn"](SHAPE, 46), np.random.default_rng(0)
        self.net, self.start = (
            CompiledNetwork(architecture_of(stack, SHAPE)),
            stack.first_weights(0),
        )
        self.x, self.y = rng.standard_normal((68, 28, 28, 1), np.float32), rng.integers(46, size=68)

    def train(self, spare, sizes=(34, 34), last=()):
        target, stretches = np.empty_like(self.start), [Stretch(self.x, self.y, sizes), *last]
        with with_spare_cores(lambda: spare):
            self.net.descend(self.start, stretches, Descent("sgd", 0.01), target)
        return target.tobytes()

    def was_helped(self):
        """A thread's region begins with the range of the last items that it took."""
        own = self.net._team
        return own._own.reshape(own._room, -1)[1:, :4].view(np.int64).any()

    def train_until_helped(self):
        expected = self.train(0)
        self.net._team._own[:] = 0
        while not self.was_helped():
            assert self.train(1) == expected


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(team._Account, "pays", True)


def test_a_helper_takes_parts_even_after_a_call_has_failed(always):
    client = Client()
    with pytest.raises(FedmooError, match="labels run from"):
        client.train(1, last=[Stretch(client.x, client.y + 1000, [68])])
    client.train_until_helped()
    assert client.train(1) == Client().train(0)


@pytest.mark.parametrize("failure", [None, RuntimeError("can't start new thread")])
def test_the_caller_does_all_parts_if_no_helper_comes(always, monkeypatch, failure):
    def submit(*_):
        if failure:
            raise failure

    monkeypatch.setattr(team.ThreadPoolExecutor, "submit", submit)
    client = Client()
    assert client.train(5) == client.train(0) and not client.was_helped()


def test_small_steps_get_no_helpers(always, monkeypatch):
    monkeypatch.setattr(team.Team, "_send_for", lambda *_: pytest.fail("a helper was sent for"))
    Client().train(63, sizes=[4] * 17)


def test_after_a_loss_the_caller_works_alone_for_fifty_times_as_long():
    account = team._Account(credit=0.0)
    assert not account.pays
    account.record(0.01, 100, had_help=False)
    for seconds in (0.006, 0.012):
        account.record(seconds, 100, had_help=True)
        assert account.pays
    account.record(0.0154, 100, had_help=True)
    calls = 0
    while not account.pays:
        account.record(0.01, 100, had_help=False)
        calls += 1
    # It had saved 0.001 s, and then lost 0.0059 s.
    assert calls == 25


def test_the_time_alone_is_measured_again_ever_more_rarely():
    account, alone = team._Account(), []
    for call in range(400):
        if not (had_help := account.pays):
            alone.append(call)
        account.record(0.005 if had_help else 0.01, 100, had_help)
    assert alone == [0, 5, 38, 295]


def _fork_and_exit():
    team._Account.pays = True
    client = Client()
    client.train_until_helped()
    if not os.fork():
        client.train_until_helped()
        return
    assert os.wait()[1] == 0

    def train_for_ever():
        while True:
            client.train(1)
            started.set()

    started = threading.Event()
    threading.Thread(target=train_for_ever, daemon=True).start()
    started.wait()


@pytest.mark.slow
def test_a_forked_process_gets_its_own_helpers_and_none_delays_an_exit():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    _fork_and_exit()
