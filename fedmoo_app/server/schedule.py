"""Which rounds there are, which of them are evaluated, and who gets each model."""

from dataclasses import dataclass

from fedmoo_app.base.cost import Downlink


@dataclass(frozen=True)
class Schedule:
    num_server_rounds: int
    eval_every: int
    downlink: Downlink
    # Whether the clients have anything to score that the server cannot.
    clients_score: bool

    @property
    def broadcasts(self) -> bool:
        return self.downlink == "broadcast"

    @property
    def scoring_rounds(self) -> int:
        """How many rounds before the last `is_scored`."""
        scores = self.clients_score and self.eval_every
        return (self.num_server_rounds - 1) // self.eval_every if scores else 0

    def is_evaluated(self, server_round: int) -> bool:
        return self.eval_every > 0 and server_round > 0 and server_round % self.eval_every == 0

    def is_scored(self, server_round: int) -> bool:
        """Whether the whole pool scores that round's model, on receiving it for the next."""
        return self.clients_score and self.is_evaluated(server_round)
