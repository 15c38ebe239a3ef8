"""What every selector, aggregator, correction and codec must do. fedmoo's own pass the same tests.

    from fedmoo_app.contracts import Contract

    class TestMine(Contract):
        settings = {"correction": "my_methods:Scaffold"}

Pytest collects such a class. Without pytest, `TestMine().check()` runs all of it.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar

import numpy as np

from fedmoo_app.backends.devices import torch_threads
from fedmoo_app.base.log import silent
from fedmoo_app.client.host import ClientHost
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import Reply, Request
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.records.checkpoint import State, encode, read_state
from fedmoo_app.runs.job import prepare
from fedmoo_app.server.round import Observer
from fedmoo_app.server.round_result import RoundResult
from fedmoo_app.server.server import Server
from fedmoo_app.settings import parse_settings
from fedmoo_app.stages import client_stages

__all__ = ["Contract"]

_ROUNDS = 7
_SMALL = {
    **{"num-partitions": 8, "samples-per-client": 40, "n-ac": 6, "n-sc": 2, "device": "cpu"},
    **{"num-server-rounds": _ROUNDS, "eval-every": 3},
    **{"client-costs": "lognormal:1", "downlink": "selected"},
}


class Contract:
    """`settings` is run config that names the method. It is laid over a run of a few seconds."""

    settings: ClassVar[Mapping[str, object]] = {}

    def check(self) -> None:
        """Raises AssertionError at the first test that fails."""
        # The later tests take the earlier ones for granted.
        for name in dict.fromkeys([*vars(Contract), *dir(self)]):
            if name.startswith("test_"):
                getattr(self, name)()

    def test_it_learns(self) -> None:
        run = _plain(self)
        _require(not run.failures, f"a client failed: {run.failures[:1]}")
        model = run.server.model
        before, after = (model.test_scores(each) for each in (model.initial_weights, run.weights))
        _require(after["loss"] < before["loss"], "training did not lower the test loss")

    def test_the_seed_alone_decides(self) -> None:
        """Hosts that each build the method anew, their threads and the replies' order do not."""
        _require_same(_plain(self), _run(self.settings, hosts=3), "with other hosts")
        other = _run({**self.settings, "seed": 1})
        _require(not np.array_equal(other.weights, _plain(self).weights), "ignores the seed")

    def test_it_resumes_exactly(self) -> None:
        """`state` has all that it remembers, and it never writes into an array that it gave out."""
        whole = _plain(self)
        with TemporaryDirectory() as folder:
            (file := Path(folder, "state")).write_bytes(encode(whole.states[2]))
            _require_same(whole, _run(self.settings, state=read_state(file)[0]), "after a resume")

    def test_a_round_that_does_not_count_leaves_no_trace(self) -> None:
        def halved(request: Request, reply: Reply) -> bool:
            return request.server_round == 3 and reply.client == min(request.work)

        def lost(request: Request, reply: Reply) -> bool:
            return request.server_round == 3

        settings = {**self.settings, "quorum": 1.0, "eval-every": 0}
        # A selector may learn from any reply.
        settings["selector"] = "uniform"
        some, none = (_run(settings, fails=each) for each in (halved, lost))
        _require_same(some, none, "if a skipped round had some replies")

    def test_it_keeps_to_a_budget(self) -> None:
        for share in (0.7, 0.999):
            budget = share * _plain(self).server.ledger.total_bytes
            server = _run({**self.settings, "budget-mb": budget / 1e6}).server
            _require(server.ledger.total_bytes <= budget, "the run went over its budget")
            _require(server.stop_reason == "budget", "the budget did not end the run")

    def test_it_goes_on_when_a_client_dies(self) -> None:
        dead = _plain(self).cohorts[0][0]
        run = _run(
            self.settings, fails=lambda asked, own: own.client == dead and asked.server_round > 1
        )
        _require(run.server.rounds == _ROUNDS, "the run ended early")
        _require(not run.server.health.skipped_rounds, "a round was skipped")


@dataclass
class _Run(Observer):
    server: Server
    states: list[State] = field(default_factory=list)
    cohorts: list[list[int]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def weights(self) -> Vector:
        return self.server.weights

    def on_model(self, result: RoundResult) -> None:
        self.states.append(self.server.state())
        self.cohorts.append(result.cohort)
        self.failures += result.failures.values()


@dataclass
class _Hosts:
    hosts: list[ClientHost]
    fails: Callable[[Request, Reply], bool]
    message_bytes: int = 0

    def exchange(self, request: Request) -> Iterator[Reply]:
        for number, host in reversed(list(enumerate(self.hosts))):
            part = request.only(each for each in request.work if each % len(self.hosts) == number)
            for reply in host.answer(replace(part, weights=part.weights.copy())):
                yield Reply(reply.client, failure="gone") if self.fails(request, reply) else reply


def _run(
    settings: Mapping[str, object],
    hosts: int = 1,
    state: State | None = None,
    fails: Callable[[Request, Reply], bool] = lambda request, reply: False,
) -> _Run:
    with torch_threads(1), contextlib.ExitStack() as stack:
        job = prepare(parse_settings({**_SMALL, **settings}), silent)
        assert job.federation.data is not None
        if state:
            job.server.restore(state)
        own, data = job.settings.pick(HostSettings), job.federation.data
        built = [ClientHost(own, data, client_stages(own), min(hosts, 2)) for _ in range(hosts)]
        for host in built:
            stack.callback(host.close)
        run = _Run(job.server)
        job.server.run(_Hosts(built, fails), run)
    return run


def _plain(contract: Contract) -> _Run:
    return _once(tuple(contract.settings.items()))


@lru_cache(maxsize=1)
def _once(settings: tuple[tuple[str, object], ...]) -> _Run:
    return _run(dict(settings))


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def _require_same(one: _Run, other: _Run, when: str) -> None:
    _require(np.array_equal(one.weights, other.weights), f"the model comes out otherwise {when}")
