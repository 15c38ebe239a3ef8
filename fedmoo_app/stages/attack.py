"""`attack`: simulated clients that are hostile, to try the defences on."""

from dataclasses import dataclass

import numpy as np

from fedmoo_app.base.registry import Method, Number, is_none, look_up
from fedmoo_app.base.seeds import generator


@dataclass(frozen=True)
class Attack:
    """A hostile client multiplies its update by `factor`, or takes class k for class K - 1 - k."""

    factor: float = 1.0
    flips_labels: bool = False


_SHARE = Number("the share of clients, from 0 to 1", 0.2, lambda share: 0 <= share <= 1)
ATTACKS = {
    "sign-flip": Method(Attack(factor=-1), _SHARE),
    "label-flip": Method(Attack(flips_labels=True), _SHARE),
    "scale": Method(Attack(factor=100), _SHARE),
}


def parse_attack(spec: str) -> tuple[Attack, float]:
    """With the share of clients that make it."""
    if is_none(spec):
        return Attack(), 0.0
    attack, (share,) = look_up("attack", spec, ATTACKS)
    return attack, share


def hostile_clients(spec: str, clients: int, seed: int) -> dict[int, Attack]:
    attack, share = parse_attack(spec)
    if not share:
        return {}
    drawn = generator(seed, "attack").permutation(clients)[: round(share * clients)]
    return dict.fromkeys(np.sort(drawn).tolist(), attack)
