"""DP-SGD (Abadi et al., 2016), for one client's round."""

import functools
import logging
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedmoo_app.backends.base import Backend
from fedmoo_app.backends.devices import sent_to
from fedmoo_app.backends.rows import Indices
from fedmoo_app.backends.samples import Samples
from fedmoo_app.base.norms import length_of
from fedmoo_app.base.notes import tell_once
from fedmoo_app.data.clients.federation import ClientData
from fedmoo_app.privacy.clipping import deviations, shortened
from fedmoo_app.privacy.randomness import Quantiles, Stream
from fedmoo_app.protocol.protection import Noising
from fedmoo_app.strategies.augmentation import Augmentation
from fedmoo_app.strategies.client_steps import Batch
from fedmoo_app.strategies.local_training import Differentiate
from fedmoo_app.tasks.base import Objective
from fedmoo_app.tasks.networks.calling import NamedTensors

# The most that a step takes the mean gradient of.
_ROWS_OF_A_SUBJECT = 32


class PrivateSgd:
    """The backend clips many samples at once if it can keep them apart. Otherwise each sample or
    subject is a batch of its own, and what its forward pass writes into the model is undone.
    """

    def __init__(
        self,
        noising: Noising,
        stream: Stream,
        samples: Samples,
        client: ClientData,
        augment: Augmentation,
        backend: Backend,
        objective: Objective,
    ) -> None:
        self._noising, self._stream, self._samples = noising, stream, samples
        self._backend, self._objective, self._rows = backend, objective, client.shard.train
        self._subjects = samples.by_subject(self._rows) if samples.has_subjects else []
        self._augment, self._rng = augment, np.random.default_rng(stream.seed())
        self._size, self._expected = client.size, noising.sampling_rate * client.size
        self._drawn: Indices = np.empty(0, np.int64)
        self._excess_within: Tensor | float = 0.0
        stream.quantiles = _compiled_quantiles() or stream.quantiles

    def batches(self) -> Iterator[Batch]:
        """One for each step. They are empty, as `gradients` fetches the step's samples itself."""
        empty = NamedTensors({}, 0), torch.empty(0)
        for _ in range(self._noising.steps):
            # As many coins whichever rows are unused, so that `privacy-seed` gives the same noise.
            coins = self._stream.coins(self._size, self._noising.sampling_rate)
            self._drawn = coins[: len(self._subjects or self._rows)].nonzero()[0]
            yield empty

    def gradients(self, differentiate: Differentiate) -> Differentiate:
        """Its loss is 0, so that no client step can use the real one."""
        clip, deviation = self._noising.clip, deviations(self._noising).total
        backend, objective = self._backend, self._objective

        def noised(_x: NamedTensors, _y: Tensor, out: Tensor) -> float:
            total, undo = self._stream.normal(len(out)), None
            total *= deviation
            # A GPU keeps its sums, so that the host can draw the next noise meanwhile.
            on_device: Tensor | float = 0.0
            for batch, is_one_unit in self._drawn_batches():
                norms = None if is_one_unit else backend.clipped_sum(*batch, objective, clip, out)
                if norms is None:
                    undo = undo or backend.model.undoing()
                    for unit in [batch] if is_one_unit else _singly(batch):
                        differentiate(*unit, out)
                        undo()
                        gradient = out.cpu().numpy()
                        self._excess_within += (length_of(gradient) <= clip) - 0.5
                        total += shortened(gradient, clip)
                    continue
                if self._noising.is_adaptive:
                    self._excess_within += (norms <= clip).sum().double() - len(norms) / 2
                if out.is_cpu:
                    total += out.numpy()
                else:
                    on_device += out.double()
            if out.is_cpu:
                np.multiply(total, 1 / self._expected, out=out.numpy(), casting="same_kind")
            else:
                out.copy_((sent_to(out.device, total) + on_device) / self._expected)
            return 0.0

        return noised

    def share_within(self) -> float:
        """Of the round's gradients, with every step's noise."""
        steps = self._noising.steps
        noise = deviations(self._noising).count_ * float(self._stream.normal(steps).sum())
        excess = float(self._excess_within) + noise
        return min(max(0.5 + excess / (steps * self._expected), 0), 1)

    def _drawn_batches(self) -> Iterator[tuple[Batch, bool]]:
        """Each with whether it is clipped as a whole. None of them is larger than a scored one."""
        seed, samples = self._stream.seed() % 2**32, self._samples
        subjects = [self._subjects[n] for n in self._drawn] if self._subjects else []
        for rows in subjects:
            if len(rows) > 1:
                tell_once("Note: DP-SGD gives each subject with several rows a pass of its own.")
                some = np.random.default_rng([seed, rows[0]]).permutation(rows)[:_ROWS_OF_A_SUBJECT]
                yield self._augment(samples.fetch(some, seed), self._rng), True
        lone = np.array([rows[0] for rows in subjects if len(rows) == 1], np.int64)
        singles = lone if self._subjects else self._rows[self._drawn]
        if self._backend.task.schema.inputs:
            yield from ((sample, True) for sample in samples.singly(singles, seed))
            return
        for batch in samples.chunks(singles, seed):
            if self._augment.may_mix_samples:
                yield from _joined([self._augment(each, self._rng) for each in _singly(batch)])
            else:
                yield self._augment(batch, self._rng), False


def _singly(batch: Batch) -> Iterator[Batch]:
    x, y = batch
    return zip(map(NamedTensors.of_dense, x.dense[:, None]), y[:, None], strict=True)


def _joined(samples: list[Batch]) -> Iterator[tuple[Batch, bool]]:
    """A user's augmentation may give some samples targets of another shape or type."""
    alike: dict[object, list[Batch]] = {}
    for x, y in samples:
        alike.setdefault((y.shape, y.dtype), []).append((x, y))
    for own in alike.values():
        inputs = NamedTensors.of_dense(torch.cat([x.dense for x, _ in own]))
        yield (inputs, torch.cat([y for _, y in own])), False


@functools.cache
def _compiled_quantiles() -> Quantiles | None:
    """SciPy's would take about as long as a small model's gradient."""
    try:
        from fedmoo_app.kernels.normal_quantiles import normal_quantiles

        normal_quantiles(np.zeros(1, np.uint64))
    except Exception as error:
        logging.getLogger("fedmoo").debug("No generated quantiles: %r", error)
        return None
    return normal_quantiles
