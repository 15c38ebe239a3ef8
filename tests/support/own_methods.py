"""Users' aggregators, corrections and codecs, sound and faulty."""

import numpy as np
import torch
from torch import nn

from fedmoo_app import Aggregator, Codec, Correction


class Median(Aggregator):
    def reduce(self, contributions):
        return np.median([each.delta for each in contributions], axis=0)


class Heavy(Aggregator):
    def __init__(self, shapes, beta=0.5):
        super().__init__(shapes)
        self.beta, self.velocity = beta, np.zeros(self.size, np.float32)

    def step(self, update, decay):
        self.velocity = self.beta * self.velocity + update
        return self.velocity

    def state(self):
        return {"velocity": self.velocity}

    def restore(self, state):
        self.velocity = state["velocity"]


class Forgetful(Heavy):
    def restore(self, state):
        pass


class Overwriting(Heavy):
    def step(self, update, decay):
        self.velocity *= self.beta
        self.velocity += update
        return self.velocity


class Short(Aggregator):
    def step(self, update, decay):
        return update[:3]


class Half(Codec):
    def nbytes(self, size):
        return 2 * size

    def encode(self, vector, rng):
        return vector.astype(np.float16).view(np.uint8)

    def decode(self, payload, size):
        return payload.view(np.float16)


class Boastful(Half):
    def nbytes(self, size):
        return size


class Bytes(Half):
    def encode(self, vector, rng):
        return vector.tobytes()


class Homesick(Correction):
    """Pulls towards where the client's last round ended."""

    keeps = ("home",)

    def correct(self, training, loss, gradient):
        if "home" in training.state:
            gradient += 0.1 * (training.point.theta - torch.tensor(training.state["home"]))

    def finish(self, training):
        training.state["home"] = training.point.theta.numpy().copy()


class Undeclared(Homesick):
    keeps = ()


class Counting(Correction):
    """Its count is in none of the states."""

    calls = 0

    def correct(self, training, loss, gradient):
        self.calls += 1
        gradient *= 1 + self.calls % 3


def first_weight(model):
    return next(model.parameters()).mean()


def softmax(input_shape, classes):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(np.prod(input_shape), classes))


class Misspelt(Aggregator):
    def aggregate(self, contributions):
        return contributions[0].delta


class Curious(Aggregator):
    def reduce(self, contributions):
        return sum(each.objective * each.delta for each in contributions)


class Returning(Correction):
    def correct(self, training, loss, gradient):
        return gradient * 2


class Unasked(Correction):
    def correct(self, training, loss, gradient):
        gradient += training.mean


class Aliasing(Homesick):
    def finish(self, training):
        training.state["home"] = training.point.theta.numpy()


class Hiding(Half):
    def encode(self, vector, rng):
        return super().encode(np.nan_to_num(vector), rng)


def normalised(input_shape, classes):
    return torch.nn.Sequential(torch.nn.BatchNorm2d(1), softmax(input_shape, classes))


def normalised_table(input_shape, classes):
    return nn.Sequential(nn.BatchNorm1d(input_shape[0]), softmax(input_shape, classes))


class Renormalising(nn.Module):
    """Its forward pass writes into its weights, and into a buffer that is not saved."""

    def __init__(self, shape, classes):
        super().__init__()
        self.words, self.head = nn.Embedding(200, 8, max_norm=1.0), nn.Linear(8, classes)
        self.register_buffer("last", torch.zeros(8), persistent=False)

    def forward(self, ids):
        vectors = self.words(ids).mean(dim=1)
        outputs = self.head(vectors + self.last)
        self.last = vectors.detach().mean(dim=0)
        return outputs


def renormalising(shape, classes):
    return Renormalising(shape, classes)
