"""A second algorithm: logistic regression by Newton steps on summed statistics (GLORE; Wu et al.,
2012). Its sums are longer than its model, and travel in float64.
"""

from dataclasses import dataclass

import numpy as np
import torch

from fedmoo_app.client.stage import ClientAlgorithm
from fedmoo_app.protocol.arrays import SentDoubles
from fedmoo_app.protocol.message import Message
from fedmoo_app.stages.base import Algorithm

MODEL = "newton:logistic"


def logistic(input_shape, num_classes):
    return torch.nn.Linear(input_shape[0], 1)


@dataclass(frozen=True)
class Coefficients(Message):
    """The model's own weights are float32."""

    values: SentDoubles


class NewtonClient(ClientAlgorithm):
    is_exact = True

    def size(self, layout):
        return layout.parameters * (1 + layout.parameters)

    def on_client(self, visit, reply):
        x, y = visit.model.samples.arrays(visit.model.clients[reply.client].shard.train)
        x = np.column_stack([x, np.ones(len(x))])
        logits = x @ visit.request.get(Coefficients).values
        chances = 1 / (1 + np.exp(-logits))
        reply.metrics["train_loss"] = float(np.mean(np.logaddexp(0, logits) - y * logits))
        return np.append(x.T @ (chances - y), (x.T * chances * (1 - chances)) @ x)


class Newton(Algorithm):
    name, Client = "newton", NewtonClient

    def __init__(self, size):
        self.coefficients = np.zeros(size)

    @classmethod
    def trains(cls, model, trainer):
        return model == MODEL

    @classmethod
    def build(cls, config, run):
        return cls(run.model.layout.parameters)

    def broadcast(self):
        return [Coefficients(self.coefficients)]

    def open(self, current):
        current.cohort = dict.fromkeys(current.cohort, 1.0)

    def apply(self, current, weights, sums):
        size = len(weights)
        gradient, hessian = sums[:size], sums[size:].reshape(size, size)
        self.coefficients = self.coefficients - np.linalg.solve(hessian, gradient)
        return self.coefficients.astype(np.float32)

    def state(self):
        return {"coefficients": self.coefficients}

    def restore(self, state):
        self.coefficients = state["coefficients"]
