"""Sites' bandwidth and speed as the rounds have shown them, in place of what they declared."""

import numpy as np

from fedmoo_app.data.clients.costs import ClientCosts, Values
from fedmoo_app.records.checkpoint import State

# No measurement is finer, so that none makes a site seem infinitely fast.
_LEAST_SECONDS = 1e-3


class Measured:
    """The first measurement replaces a figure, and each later one moves it halfway.

    The bandwidth is the one that a round sees: Flower's waiting counts as transfer.
    """

    def __init__(self, costs: ClientCosts, training_seconds: Values) -> None:
        self._seconds_a_byte, self._training = 8e-6 / costs.bandwidth, training_seconds.copy()
        self._is_known = np.zeros(len(training_seconds), bool)

    def round_seconds(self, nbytes: int) -> Values:
        return self._training + nbytes * self._seconds_a_byte

    def note(self, client: int, nbytes: int, round_trip: float, working: float | None) -> None:
        """Of one that was late, only the least that its round trip took is known."""
        if working is None:
            round_trip = max(
                round_trip, self._training[client] + nbytes * self._seconds_a_byte[client]
            )
        # What a site says of its work cannot shorten the whole.
        is_credible = working is not None and 0 <= working <= round_trip
        training = working if is_credible and working else min(self._training[client], round_trip)
        transfer, share = max(round_trip - training, _LEAST_SECONDS), 0.5 ** self._is_known[client]
        self._training[client] += share * (training - self._training[client])
        self._seconds_a_byte[client] += share * (transfer / nbytes - self._seconds_a_byte[client])
        self._is_known[client] = True

    def state(self) -> State:
        return {name.lstrip("_"): values.copy() for name, values in vars(self).items()}

    def restore(self, state: State) -> None:
        """A site that has joined since keeps what it declared."""
        for name, values in state.items():
            getattr(self, f"_{name}")[: len(values)] = values
