"""The keys and shares of secure aggregation: X25519, HKDF, ChaCha20-Poly1305 and Shamir's."""

from collections.abc import Mapping

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedmoo_app.privacy.graph import threshold_of
from fedmoo_app.privacy.shamir import SEED_BYTES, seed_of, shares_of

KEY_BYTES = 32
# A share of each of an offer's two seeds, and the tag.
SEALED_BYTES = 2 * SEED_BYTES + 16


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
    return shares_of(seed, holders, threshold_of(holders))


def joined(shares: Mapping[int, bytes], holders: list[int]) -> bytes | None:
    """From the shares of some of the sorted `holders`. None if they are too few."""
    needed = threshold_of(len(holders))
    points = [(place, shares[each]) for place, each in enumerate(holders, 1) if each in shares]
    return seed_of(dict(points[:needed])) if len(points) >= needed else None
