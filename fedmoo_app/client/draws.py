"""Each client's own stream of torch's random numbers, though a process has one generator."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from fedmoo_app.base.seeds import ONE_AT_A_TIME
from fedmoo_app.protocol.arrays import Vector


class _Watching(TorchFunctionMode):
    """Calls go through `call`, on this thread alone."""

    def __init__(self, call: Callable[[object, Callable[[], Any]], Any]) -> None:
        super().__init__()
        self._call = call

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return self._call(func, lambda: func(*args, **kwargs or {}))


class Draws:
    """Threads take turns with the generator, one drawing function at a time.

    `trial` trains and scores as a client would, and returns the weights. It shows which functions
    never draw. If it comes out otherwise in turns, as under activation checkpointing, a client
    keeps the generator for all of its work.
    """

    def __init__(self, trial: Callable[[], Vector], device: torch.device) -> None:
        self._quiet: set[object] | None = None
        with torch.random.fork_rng(devices=[]):
            before = torch.get_rng_state()
            trial()
            # A GPU has a generator of its own, and only one thread.
            self.any = device.type != "cpu" or not torch.equal(before, torch.get_rng_state())
            if self.any and device.type == "cpu":
                self._learn_to_take_turns(trial)

    @property
    def in_turns(self) -> bool:
        return self._quiet is not None

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        if not self.any:
            yield
        elif self._quiet is None:
            with ONE_AT_A_TIME:
                torch.manual_seed(seed)
                yield
        else:
            with self._taking_turns(seed, self._quiet):
                yield

    def _taking_turns(self, seed: int, quiet: set[object]) -> TorchFunctionMode:
        own = torch.Generator().manual_seed(seed)

        def call(function: object, run: Callable[[], Any]) -> Any:
            if function in quiet:
                return run()
            with ONE_AT_A_TIME:
                before = torch.get_rng_state()
                torch.set_rng_state(own.get_state())
                try:
                    return run()
                finally:
                    own.set_state(torch.get_rng_state())
                    torch.set_rng_state(before)

        return _Watching(call)

    def _learn_to_take_turns(self, trial: Callable[[], Vector]) -> None:
        draws: dict[object, bool] = {}

        def call(function: object, run: Callable[[], Any]) -> Any:
            before, result = torch.get_rng_state(), run()
            has_drawn = not torch.equal(before, torch.get_rng_state())
            draws[function] = has_drawn or draws.get(function, False)
            return result

        torch.default_generator.manual_seed(0)
        expected = trial()
        with contextlib.suppress(Exception):
            with _Watching(call):
                trial()
            quiet, before = {each for each in draws if not draws[each]}, torch.get_rng_state()
            with self._taking_turns(0, quiet):
                is_same = np.array_equal(trial(), expected, equal_nan=True)
            if is_same and torch.equal(before, torch.get_rng_state()):
                self._quiet = quiet
