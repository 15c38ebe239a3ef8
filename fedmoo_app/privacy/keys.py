"""The keys and shares of secure aggregation: X25519, HKDF, ChaCha20-Poly1305 and Shamir's."""

import secrets
from collections.abc import Mapping

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

KEY_BYTES, SEED_BYTES = 32, 16
# A share of each of an offer's two seeds, and the tag.
SEALED_BYTES = 2 * SEED_BYTES + 16
# The server never sees a sum of fewer.
LEAST_SUM = 3
# In a larger cohort, each client masks with so many of the others (Bell et al., 2020).
MOST_NEIGHBOURS = 40


def new_seed() -> bytes:
    return secrets.token_bytes(SEED_BYTES)


def threshold_of(holders: int) -> int:
    """More than half, so that no two halves can each open one of a client's two seeds."""
    return max(LEAST_SUM, holders // 2 + 1)


def derived(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=b"fedmoo " + purpose).derive(secret)


class KeyPair:
    """Its methods raise ValueError for a key that is none."""

    def __init__(self, seed: bytes) -> None:
        self._private = X25519PrivateKey.from_private_bytes(derived(seed, b"key"))
        self.public = self._private.public_key().public_bytes_raw()

    def agreed(self, other: bytes, purpose: bytes) -> bytes:
        return derived(self._private.exchange(X25519PublicKey.from_public_bytes(other)), purpose)

    def sealed(self, text: bytes, other: bytes, offer: bytes) -> bytes:
        return self._cipher(other, offer).encrypt(bytes(12), text, None)

    def opened(self, sealed: bytes, other: bytes, offer: bytes) -> bytes:
        """Raises InvalidTag if it was changed, or is of another offer."""
        return self._cipher(other, offer).decrypt(bytes(12), sealed, None)

    def _cipher(self, other: bytes, offer: bytes) -> ChaCha20Poly1305:
        # The offer's fresh key makes this one new for each message, so the nonce may be fixed.
        return ChaCha20Poly1305(self.agreed(other, b"shares " + offer))


def split(seed: bytes, holders: int) -> list[bytes]:
    """A share for each, in the order of the holders' numbers."""
    from Crypto.Protocol.SecretSharing import Shamir

    return [share for _, share in Shamir.split(threshold_of(holders), holders, seed, ssss=False)]


def joined(shares: Mapping[int, bytes], holders: list[int]) -> bytes | None:
    """From the shares of some of the sorted `holders`. None if they are too few."""
    from Crypto.Protocol.SecretSharing import Shamir

    needed = threshold_of(len(holders))
    points = [(place, shares[each]) for place, each in enumerate(holders, 1) if each in shares]
    return Shamir.combine(points[:needed], ssss=False) if len(points) >= needed else None
