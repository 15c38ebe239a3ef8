"""A client's side of secure aggregation. It uses each secret once, whatever the server asks."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
from cryptography.exceptions import InvalidTag
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.norms import length_of
from fedmoo_app.client.stage import ClientStage
from fedmoo_app.codecs.base import pack_codes
from fedmoo_app.privacy.graph import is_good, threshold_of
from fedmoo_app.privacy.keys import KeyPair, split
from fedmoo_app.privacy.masks import LARGEST_FIGURE, Figures, Words
from fedmoo_app.privacy.shamir import SEED_BYTES, new_seed
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.exchange import NOT_FINITE, WITHIN, Reply, Request, Work
from fedmoo_app.protocol.protection import Keyed, Keying, Keyings, Masking, Offering, Unmasking
from fedmoo_app.stages.privacy.client import update_clip
from fedmoo_app.strategies.update_path import SumsPath, UpdatePath

_LOST = "it has lost the secrets of this round"


class Secrets(BaseModel):
    """An offer's two seeds are gone once they have masked, and its `peers` once it has opened."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    channel: bytes = b""
    holders: dict[int, bytes] = {}
    own_seed: bytes = b""
    pair_seed: bytes = b""
    peers: dict[int, bytes] = {}


class Masker:
    """It leaves the client's next secrets in its reply."""

    def __init__(self, request: Request, reply: Reply) -> None:
        self._client, self._reply = reply.client, reply
        self._secrets = Secrets.model_validate_json(request.secrets.get(reply.client, b"{}"))

    def answer(self, keying: Keying) -> None:
        """For an exchange without a model."""
        with self._changing():
            opened = self._opened(keying.unmasking) if keying.unmasking else {}
            key, sealed = self._offer(keying.offering) if keying.offering else (b"", {})
            if not (keying.offering or keying.unmasking):
                self._secrets = Secrets(channel=new_seed())
                key = KeyPair(self._secrets.channel).public
        self._reply.keyed = Keyed(key, sealed, opened)

    def masked(self, masking: Masking, words: Words) -> Payload:
        secrets, peers = self._secrets, masking.peers
        pair = KeyPair(secrets.pair_seed)
        if not secrets.pair_seed or peers.get(self._client) != pair.public:
            raise FedmooError(_LOST)
        self._require_enough(peers.keys() <= secrets.holders.keys(), len(peers))
        with self._changing():
            words.add_own_mask(secrets.own_seed, True)
            for peer in peers.keys() - {self._client}:
                words.add_pair_mask(pair, peers[peer], self._client < peer)
            secrets.own_seed, secrets.pair_seed, secrets.peers = b"", b"", peers
        wide = words.wide.astype("<u8").view(np.uint8)
        return np.concatenate([pack_codes(words.codes, masking.bits), wide])

    def _offer(self, offering: Offering) -> tuple[bytes, dict[int, bytes]]:
        channel, holders = KeyPair(self._secrets.channel), offering.holders
        if not self._secrets.channel or holders.get(self._client) != channel.public:
            raise FedmooError(_LOST)
        # Holders with one key are one holder.
        if not is_good(len(holders) + max(0, offering.others), len(set(holders.values())) - 1):
            raise FedmooError("it refuses to mask with too few peers for the cohort")
        self._secrets = secrets = Secrets(
            channel=self._secrets.channel,
            holders=holders,
            own_seed=new_seed(),
            pair_seed=new_seed(),
        )
        key = KeyPair(secrets.pair_seed).public
        shares = (split(seed, len(holders)) for seed in (secrets.own_seed, secrets.pair_seed))
        return key, {
            holder: channel.sealed(own + pair, holders[holder], key)
            for holder, own, pair in zip(sorted(holders), *shares, strict=True)
        }

    def _opened(self, unmasking: Unmasking) -> dict[int, bytes]:
        """Of a survivor its own mask's seed, and of any other that of its pairs'. Never both."""
        secrets, survivors = self._secrets, set(unmasking.survivors)
        if not secrets.peers:
            raise FedmooError(_LOST)
        self._require_enough({self._client} <= survivors <= secrets.peers.keys(), len(survivors))
        peers, secrets.peers, channel, opened = secrets.peers, {}, KeyPair(secrets.channel), {}
        for peer, offer in peers.items():
            both = channel.opened(unmasking.sealed.get(peer, b""), secrets.holders[peer], offer)
            opened[peer] = both[:SEED_BYTES] if peer in survivors else both[SEED_BYTES:]
        return opened

    def _require_enough(self, fits: bool, count: int) -> None:
        if not fits or count < threshold_of(len(self._secrets.holders)):
            raise FedmooError("it refuses a sum of too few clients, or of others than it was told")

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, InvalidTag):
            raise FedmooError("it was sent a key or a share that is not valid") from None
        self._reply.secrets = self._secrets.model_dump_json().encode()


class MaskingClient(ClientStage):
    message = Keyings

    def admit(self, request: Request, run: str) -> Request:
        for client, work in request.work.items():
            is_masked = (keying := request.keying_for(client)) and keying.masking
            if self.settings.terms.secure_aggregation and Work.TRAIN in work and not is_masked:
                raise FedmooError("it was asked for an update without a mask")
        return request

    def answer(self, request: Request, client: int) -> Reply:
        reply = Reply(client)
        try:
            Masker(request, reply).answer(request.keying_for(client) or Keying())
        except FedmooError as error:
            return Reply(client, failure=str(error))
        return reply

    def encode(
        self,
        request: Request,
        reply: Reply,
        update: Vector,
        path: UpdatePath,
        rng: np.random.Generator,
    ) -> Payload | None:
        """The loss and the other figures travel under the mask too."""
        keying = request.keying_for(reply.client)
        if not (keying and keying.masking):
            return None
        size = path.upload_size
        parameters, clip = update[:size], update_clip(self.settings.terms, request)
        figures = Figures(reply.metrics.pop("train_loss", 0.0), reply.metrics.pop(WITHIN, 0.0))
        if size and not (clip or isinstance(path, SumsPath)):
            # The server sets the next round's step and reach by their means.
            figures = figures._replace(
                root_mean_square=length_of(parameters) / math.sqrt(size),
                largest=float(abs(parameters).max()),
            )
        words = as_words(parameters, update[size:], figures, keying.masking, rng, clip)
        return Masker(request, reply).masked(keying.masking, words)


def as_words(
    parameters: Vector,
    buffers: Vector,
    figures: Figures,
    masking: Masking,
    rng: np.random.Generator,
    clip: float,
) -> Words:
    """Rounded at random, so without bias. A `clip` above 0 still holds after the rounding."""
    others = masking.weight * np.concatenate([figures, buffers], dtype=np.float64)
    if not (np.isfinite(parameters).all() and (abs(others) < LARGEST_FIGURE).all()):
        raise FedmooError(NOT_FINITE)
    scale = masking.weight / masking.step
    exact = parameters.clip(-masking.reach, masking.reach).astype(np.float64) * scale
    while clip and length_of(codes := _rounded(exact, rng)) > clip * scale:
        exact *= 0.99
    return Words.of(codes if clip else _rounded(exact, rng), others)


def _rounded(values: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.int64]:
    return np.floor(values + rng.random(len(values))).astype(np.int64)
