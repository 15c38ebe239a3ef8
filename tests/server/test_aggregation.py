import numpy as np
import pytest

from fedmoo_app.codecs.uplink import Update
from fedmoo_app.protocol.exchange import Reply
from fedmoo_app.protocol.layout import Entry, Layout, Role
from fedmoo_app.server.aggregation import Aggregation, Method
from fedmoo_app.strategies.aggregators import build_aggregator


@pytest.mark.parametrize("total", [1, 2])
def test_those_who_answer_make_up_for_a_failed_client(total):
    """Parameters keep the cohort's total weight; buffers take a mean whatever it is."""
    layout = Layout((Entry("weight", (1,), Role.SHARED), Entry("mean", (1,), Role.BUFFER)))
    cohort = {0: 0.1 * total, 1: 0.3 * total, 2: 0.6 * total}
    aggregation = Aggregation(Method(build_aggregator("mean", [(1,)])), layout, cohort)
    for client, change in enumerate(np.array([[4], [8]], np.float32)):
        aggregation.add(Reply(client, metrics={"train_loss": 1.0}), Update(change, change), 1, 0.1)
    weights = aggregation.applied_to(np.array([10, 20], np.float32), 1, 1)
    assert weights == pytest.approx([10 + 7 * total, 20 + 7])
