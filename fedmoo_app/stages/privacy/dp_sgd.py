"""DP-SGD (Abadi et al., 2016), for one client's round."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fedmoo_app.backends.base import Backend
from fedmoo_app.backends.samples import Samples
from fedmoo_app.base.norms import length_of
from fedmoo_app.data.clients.federation import ClientData
from fedmoo_app.privacy.clipping import deviations, shortened
from fedmoo_app.privacy.randomness import Stream
from fedmoo_app.protocol.protection import Noising
from fedmoo_app.strategies.client_steps import Batch
from fedmoo_app.strategies.local_training import Differentiate
from fedmoo_app.tasks.base import Objective
from fedmoo_app.tasks.networks.calling import NamedTensors

Augment = Callable[[Batch, np.random.Generator], Batch]
# The most that a step takes the mean gradient of.
_ROWS_OF_A_SUBJECT = 32


class PrivateSgd:
    """Each sample or subject is a batch of its own, so that nothing can mix two of them.

    What its forward pass writes into the model, as `Embedding(max_norm=...)` does, is undone.
    """

    def __init__(
        self,
        noising: Noising,
        stream: Stream,
        samples: Samples,
        client: ClientData,
        augment: Augment,
        backend: Backend,
        objective: Objective,
    ) -> None:
        self._backend, self._objective = backend, objective
        self._units, self._model = samples.by_subject(client.shard.train), backend.model
        self._noising, self._stream, self._samples = noising, stream, samples
        self._augment, self._rng = augment, np.random.default_rng(stream.seed())
        self._size, self._expected = client.size, noising.sampling_rate * client.size
        self._drawn, self._excess_within = list[np.ndarray](), 0.0

    def batches(self) -> Iterator[Batch]:
        """One for each step. They are empty, as `gradients` fetches the step's samples itself."""
        for _ in range(self._noising.steps):
            # As many coins whichever rows are unused, so that `privacy-seed` gives the same noise.
            coins = self._stream.uniform(self._size)[: len(self._units)]
            self._drawn = [
                self._units[n] for n in np.flatnonzero(coins < self._noising.sampling_rate)
            ]
            yield NamedTensors({}, 0), torch.empty(0)

    def gradients(self, differentiate: Differentiate) -> Differentiate:
        """Its loss is 0, so that no client step can use the real one."""

        def noised(_x: NamedTensors, _y: Tensor, out: Tensor) -> float:
            clip = self._noising.clip
            total = deviations(self._noising).total * self._stream.normal(len(out))
            undo = self._model.undoing()
            samples = list(self._each_sample())
            if samples and samples[0][0].is_dense and not self._samples.has_subjects:
                x = NamedTensors.of_dense(torch.cat([x.dense for x, _ in samples]))
                y = torch.cat([y for _, y in samples])
                norms = self._backend.clipped_sum(x, y, self._objective, clip, out)
                if norms is not None:
                    self._excess_within += int((norms <= clip).sum()) - len(y) / 2
                    total += out.cpu().numpy()
                    samples = []
            for sample in samples:
                differentiate(*sample, out)
                undo()
                gradient = out.cpu().numpy()
                self._excess_within += (length_of(gradient) <= clip) - 0.5
                total += shortened(gradient, clip)
            out.copy_(torch.from_numpy(total / self._expected))
            return 0.0

        return noised

    def share_within(self) -> float:
        """Of the round's gradients, with every step's noise."""
        steps = self._noising.steps
        noise = deviations(self._noising).count_ * float(self._stream.normal(steps).sum())
        return min(max(0.5 + (self._excess_within + noise) / (steps * self._expected), 0), 1)

    def _each_sample(self) -> Iterator[Batch]:
        seed = self._stream.seed() % 2**32
        if self._samples.has_subjects:
            for rows in self._drawn:
                some = np.random.default_rng([seed, rows[0]]).permutation(rows)[:_ROWS_OF_A_SUBJECT]
                yield self._augment(self._samples.fetch(some, seed), self._rng)
            return
        for sample in self._samples.singly(np.array(self._drawn, np.int64).ravel(), seed):
            yield self._augment(sample, self._rng)
