"""What a client adds to a tally and takes out of it before sending it. It needs no torch."""

import logging
from dataclasses import replace

from fedmoo_app.data.clients.federation import HostData
from fedmoo_app.data.clients.partitions import Shard
from fedmoo_app.protocol.exchange import Work, fineness_for
from fedmoo_app.tasks.metrics.calibration import calibration_sums
from fedmoo_app.tasks.metrics.importance import Losses, importance_split, permutation_importance
from fedmoo_app.tasks.metrics.ranking import sealed
from fedmoo_app.tasks.metrics.tally import Tally


def as_sent(
    tally: Tally, name: str, work: Work, data: HostData, shard: Shard, losses: Losses
) -> Tally:
    """`name` is its key in `Reply.tallies`, and `losses` are of the model that it counts."""
    sent = replace(tally, ranks=sealed(tally.ranks, fineness_for(work)))
    # A test client has no training rows, and tests on its validation rows too.
    is_test = name == "test" or not len(shard.train)
    if Work.CALIBRATE in work and is_test and len(sent.ranks) < len(tally.ranks):
        sent = replace(sent, calibration=calibration_sums(tally.ranks))
    if Work.IMPORTANCE in work and name == importance_split(shard):
        try:
            sent = replace(sent, importance=permutation_importance(data, shard, losses))
        except Exception:
            # A user's model may refuse permuted rows, and that must not cost the run its scores.
            logging.getLogger("fedmoo").exception("The columns' importance cannot be measured.")
    return sent
