"""A stage as a contributor would write it: one file with a key, a message and state.

Clients start a little ahead of the global model, along its last step (FedACG; Kim et al., 2024).
"""

from dataclasses import dataclass, replace

import numpy as np

from fedmoo_app.base.keys import Keys, Topic, key
from fedmoo_app.client.stage import ClientStage
from fedmoo_app.protocol.arrays import SentVector
from fedmoo_app.protocol.message import Message
from fedmoo_app.stages.base import Need, Stage


class LookAheadKeys(Keys):
    topic = Topic.TRAINING

    look_ahead: float = key(0.0, "Clients start this share of a step ahead.", ge=0, lt=1)


@dataclass(frozen=True)
class Lead(Message):
    step: SentVector


class LookAheadClient(ClientStage):
    message = Lead

    def assign(self, visit, assignment):
        assignment.state["last_lead"] = visit.request.get(Lead).step
        return assignment

    def start(self, visit):
        weights = visit.start.weights + visit.request.get(Lead).step
        return replace(visit.start, weights=weights, anchor=visit.backend.model.anchor(weights))

    def on_update(self, request, reply, parameters):
        parameters += request.get(Lead).step
        reply.metrics["length"] = float(np.linalg.norm(parameters))


class LookAhead(Stage):
    name, Config, Client, metrics = "look_ahead", LookAheadKeys, LookAheadClient, ("length",)

    def __init__(self, share, run):
        self._share, self._step = np.float32(share), np.zeros_like(run.model.initial_weights)
        self.lengths = np.zeros(len(run.federation.roster))

    @classmethod
    def build(cls, config, run):
        return cls(config.look_ahead, run) if config.look_ahead else None

    @classmethod
    def needs(cls, config):
        return {"look-ahead": Need.TORCH | Need.TRAINING_FIGURES} if config.look_ahead else {}

    def client_state(self):
        return {"last_lead": len(self._step)}

    def broadcast(self):
        return [Lead(self._share * self._step)]

    def on_reply(self, current, reply):
        self.lengths = np.where(
            np.arange(len(self.lengths)) == reply.client, reply.metrics["length"], self.lengths
        )

    def on_model(self, current, weights, previous):
        self._step = weights - previous

    def add_client(self, selector):
        self.lengths = np.append(self.lengths, 0)

    def state(self):
        return {"step": self._step, "lengths": self.lengths}

    def restore(self, state):
        self._step, self.lengths = state["step"], state["lengths"]
