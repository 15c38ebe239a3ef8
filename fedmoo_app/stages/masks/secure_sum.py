"""The server's side of secure aggregation (Bonawitz et al., 2017; Bell et al., 2020).

A client first sends a key for its channel, once, and again after it has failed. Then, each round:

1. an offer: a fresh key, and sealed shares of two fresh seeds. If the cohort stays the same, this
   rides on the last round's third step;
2. its masked update;
3. if enough have survived, its share of one seed of each peer.

No secret is checkpointed, so every attempt at a round has its own.
"""

from __future__ import annotations

import contextlib
import math
import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.codecs import Codec
from fedmoo_app.codecs.base import packed_nbytes, unpack_codes
from fedmoo_app.privacy.graph import LEAST_SUM, degree_of, largest_degree, threshold_of
from fedmoo_app.privacy.keys import KEY_BYTES, SEALED_BYTES, KeyPair, joined
from fedmoo_app.privacy.masks import Figures, Words, wide_size
from fedmoo_app.privacy.shamir import SEED_BYTES
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import BadReplyError, Reply, Request, Work
from fedmoo_app.protocol.protection import Keyed, Keying, Keyings, Masking, Offering, Unmasking
from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.selectors.base import Cohort
from fedmoo_app.strategies.update_path import SumsPath, UpdatePath

if TYPE_CHECKING:
    from fedmoo_app.server.traffic import RoundTraffic

# A client's step, in root mean squares of its update: under `float32`, and under `lattice`.
_FINE, _COARSE = 1 / 8, 1.0
# In the clients' mean largest value of the last round.
_REACH = 4.0
_MOST_BITS = 32
_WRONG_SUM = "the masked sum fails its checksum: it overflowed, or an update or a share was wrong"


class Sum(NamedTuple):
    """Of the survivors, each times its weight."""

    parameters: Vector
    buffers: Vector
    figures: Figures


class SumScale:
    """The step, the reach and the bits of a sum. They follow the last round that counted."""

    def __init__(self, codec: Codec, parameters: int) -> None:
        self._codec, self._parameters = codec, parameters
        self._root_mean_square, self._largest = 1e-3, 0.5

    def masking(self, cohort: Cohort, clip: float) -> Masking:
        """For all but the peers and the weight. Within it, no sum of honest clients overflows.

        Under a client's `clip` only that may decide, since the means have no noise.
        """
        count, weight = len(cohort), math.fsum(cohort.values())
        coarseness = _COARSE if self._codec.coarsens else _FINE
        step, reach = (
            self._codec.step or coarseness * self._root_mean_square,
            _REACH * self._largest,
        )
        if clip:
            # Rounding lengthens an update, which must then shrink back into the clip.
            step, reach = coarseness * clip / math.sqrt(self._parameters), clip
        # Each client rounds by less than one step, and float32 by far less.
        slack = 2 * count
        step = max(step * weight / count, reach * weight / (2 ** (_MOST_BITS - 1) - 2 * slack))
        largest = math.ceil(reach * weight / step * (1 + 1e-6)) + count
        return Masking({}, 0.0, reach, step, min(_MOST_BITS, largest.bit_length() + 1))

    def note(self, means: Figures) -> None:
        if means.root_mean_square > 1e-9 and means.largest > 1e-9:
            self._root_mean_square, self._largest = means.root_mean_square, means.largest

    def state(self) -> State:
        return {"means": [self._root_mean_square, self._largest]}

    def restore(self, state: State) -> None:
        self._root_mean_square, self._largest = state["means"]


class SecureSum:
    def __init__(self, path: UpdatePath, codec: Codec, cohort_stays: bool) -> None:
        self._path, self._cohort_stays = path, cohort_stays
        self.scale = SumScale(codec, path.upload_size)
        self._channels: dict[int, bytes] = {}
        # Of simulated clients, which no host keeps from one message to the next.
        self._secrets: dict[int, bytes] = {}
        # Those of the open round, or once it is unmasked, of the next.
        self._holders: dict[int, list[int]] = {}
        self._offers: dict[int, Keyed] = {}
        self._are_unused = False
        self._masking = Masking({}, 0.0, 0.0, 0.0, 0)
        self._total = Words.zeros(0, 0)
        self.survivors: set[int] = set()

    def open(self, cohort: Cohort, clip: float, traffic: RoundTraffic) -> dict[int, Keying]:
        """What those who can train are told. It is empty if they are too few."""
        path = self._path
        self.survivors, self._total = set(), Words.zeros(path.upload_size, path.upload_buffers)
        newcomers = dict.fromkeys(cohort.keys() - self._channels.keys(), Keying())
        for client, keyed in self._asked(newcomers, traffic):
            # Shares that were sealed for its old channel are of no use.
            self._channels[client], self._are_unused = keyed.key, False
        members = cohort.keys() & self._channels.keys()
        if not (self._are_unused and self._offers.keys() == members):
            self._offers = dict(self._asked(self._offerings(members), traffic))
        self._are_unused = False
        if not self._is_enough(set(self._offers)):
            return {}
        weights = {client: cohort[client] for client in self._offers}
        if isinstance(path, SumsPath):
            # They are integers already, so their total is the same as without masks.
            self._masking = Masking({}, 0.0, path.reach, 1.0, path.masked_bits(len(weights)))
        else:
            self._masking = self.scale.masking(weights, clip)
        keying = {
            client: Keying(masking=replace(self._masking, peers=self._peers(client), weight=weight))
            for client, weight in weights.items()
        }
        for client, own in keying.items():
            traffic.meter_extra(client, own.nbytes, 0)
        return keying

    def onto(self, request: Request, keying: dict[int, Keying]) -> Request:
        kept = {client: self._secrets[client] for client in keying if client in self._secrets}
        return replace(request, secrets=kept).including(Keyings(keying))

    def add(self, reply: Reply, traffic: RoundTraffic) -> None:
        parameters, bits, payload = self._path.upload_size, self._masking.bits, reply.update
        boundary = packed_nbytes(parameters, bits)
        if payload is None or len(payload) != boundary + self._total.wide.nbytes:
            raise BadReplyError("its masked update has the wrong length")
        traffic.meter_extra(reply.client, 0, max(0, len(payload) - traffic.limits.upload_cap))
        self._total.codes += unpack_codes(payload[:boundary], parameters, bits)
        self._total.wide += payload[boundary:].copy().view("<u8")
        self._keep_secrets(reply)
        self.survivors.add(reply.client)

    def close(self, traffic: RoundTraffic, has_quorum: bool, goes_on: bool) -> Sum | None:
        """None if the round cannot count. With too few survivors, nobody is asked for a share."""
        found = None
        if has_quorum and self._is_enough(self.survivors):
            found = self._unmasked(traffic, self._cohort_stays and goes_on)
        for client in traffic.failures:
            # It may have restarted.
            self._channels.pop(client, None)
        return found

    def _unmasked(self, traffic: RoundTraffic, offers_again: bool) -> Sum | None:
        holders, offers, survivors = self._holders, self._offers, self.survivors
        unmaskings = {
            client: Unmasking(
                sorted(survivors.intersection(holders[client])),
                {peer: offers[peer].sealed[client] for peer in self._peers(client)},
            )
            for client in survivors
        }
        again = self._offerings(survivors) if offers_again else {}
        asked = {c: replace(again.get(c, Keying()), unmasking=u) for c, u in unmaskings.items()}
        answers = dict(self._asked(asked, traffic))
        if offers_again:
            self._offers, self._are_unused = answers, True
        for client, offer in offers.items():
            mine = answers.keys() & holders[client]
            seed = joined({each: answers[each].opened[client] for each in mine}, holders[client])
            if seed is None:
                return None
            if client in survivors:
                self._total.add_own_mask(seed, False)
            elif (pair := KeyPair(seed)).public == offer.key:
                with contextlib.suppress(ValueError):
                    for peer in survivors.intersection(holders[client]):
                        self._total.add_pair_mask(pair, offers[peer].key, client < peer)
        return self._read(traffic)

    def _read(self, traffic: RoundTraffic) -> Sum | None:
        if not (read := self._total.read(self._masking.bits)):
            traffic.failures |= dict.fromkeys(self.survivors, _WRONG_SUM)
            return None
        figures, wide = np.split(read[1], [len(Figures._fields)])
        parameters: NDArray[Any] = (read[0] * self._masking.step).astype(self._path.upload_dtype)
        buffers: NDArray[Any] = wide.astype(self._path.upload_dtype)
        if isinstance(self._path, SumsPath):
            parameters, buffers = np.append(parameters, buffers), buffers[:0]
        return Sum(parameters, buffers, Figures(*figures.tolist()))

    def _offerings(self, members: set[int]) -> dict[int, Keying]:
        self._holders = neighbourhoods(members) if len(members) >= LEAST_SUM else {}
        return {
            client: Keying(
                Offering({c: self._channels[c] for c in holders}, len(members) - len(holders))
            )
            for client, holders in self._holders.items()
        }

    def _peers(self, client: int) -> dict[int, bytes]:
        return {
            each: self._offers[each].key for each in self._holders[client] if each in self._offers
        }

    def _is_enough(self, clients: set[int]) -> bool:
        """Whether these keep the threshold in every neighbourhood.

        Also in that of a client without an offer, which bounds the dropouts of the whole cohort.
        """
        holders = self._holders.values()
        return bool(clients) and all(
            len(clients.intersection(each)) >= threshold_of(len(each)) for each in holders
        )

    def _asked(
        self, keying: dict[int, Keying], traffic: RoundTraffic
    ) -> Iterator[tuple[int, Keyed]]:
        """The sound answers."""
        for client, own in keying.items():
            traffic.meter_extra(client, own.nbytes, 0)
        work, no_model = dict.fromkeys(keying, Work.KEYS), np.empty(0, np.float32)
        request = self.onto(Request(traffic.template.server_round, no_model, work), keying)
        for reply in traffic.unchecked(request):
            if reply.keyed and _fits(reply.keyed, keying[reply.client]):
                traffic.meter_extra(reply.client, 0, reply.keyed.nbytes)
                self._keep_secrets(reply)
                yield reply.client, reply.keyed
            else:
                traffic.failures[reply.client] = reply.failure or "its keys or shares are malformed"

    def _keep_secrets(self, reply: Reply) -> None:
        if reply.secrets:
            self._secrets[reply.client] = reply.secrets


def most_key_bytes(n_sc: int, buffers: int) -> int:
    """What a client may add to a round beside a float32 update, both ways."""
    key, sealed = (4 + each for each in (KEY_BYTES, SEALED_BYTES))
    for_a_holder = 2 * (key + sealed) + key + sealed + 1 + 4 + SEED_BYTES
    own = 5 * KEY_BYTES + 8 * wide_size(buffers)
    return own + (largest_degree(n_sc) + 1) * for_a_holder


def neighbourhoods(members: set[int]) -> dict[int, list[int]]:
    """Each member with its nearest on a ring in random order: a Harary graph."""
    ring, degree = sorted(members), degree_of(len(members))
    if degree == len(ring) - 1:
        return dict.fromkeys(ring, ring)
    side = degree // 2
    secrets.SystemRandom().shuffle(ring)
    return {
        client: sorted(ring[(place + way) % len(ring)] for way in range(-side, side + 1))
        for place, client in enumerate(ring)
    }


def _fits(keyed: Keyed, asked: Keying) -> bool:
    offering, unmasking = asked.offering, asked.unmasking
    sealed = dict.fromkeys(offering.holders if offering else (), SEALED_BYTES)
    opened = dict.fromkeys(unmasking.sealed if unmasking else (), SEED_BYTES)
    lengths = [{c: len(each) for c, each in own.items()} for own in (keyed.sealed, keyed.opened)]
    key_bytes = 0 if unmasking and not offering else KEY_BYTES
    return len(keyed.key) == key_bytes and lengths == [sealed, opened]
