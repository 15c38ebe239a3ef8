import numpy as np
import pytest

from fedmoo_app.codecs.uplink import Update
from fedmoo_app.protocol.exchange import Reply
from fedmoo_app.stages.gradient import ModelAggregation
from fedmoo_app.strategies.aggregators import build_aggregator


@pytest.mark.parametrize("total", [1, 2])
def test_those_who_answer_make_up_for_a_failed_client(total):
    """Parameters keep the cohort's total weight; buffers take a mean whatever it is."""
    cohort = {0: 0.1 * total, 1: 0.3 * total, 2: 0.6 * total}
    aggregation = ModelAggregation(cohort, build_aggregator("mean", [(1,)]), 1, np.ones(3), 0.1)
    for client, change in enumerate(np.array([[4], [8]], np.float32)):
        aggregation.add(aggregation.count(Reply(client), Update(change, change)))
    assert [*aggregation.total(), *aggregation.buffers()] == pytest.approx([7 * total, 7])
