"""Partitions samples with a partitioner of `flwr-datasets`, written `flwr:NAME:key=value,...`."""

import inspect
import re
import tomllib
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.seeds import integer_seed
from fedmoo_app.data.extras import import_extra

EXAMPLE = "flwr:ShardPartitioner:num_shards_per_partition=2"
NOBODY = -1


@dataclass(frozen=True)
class FlowerRule:
    kind: str
    name: str
    options: dict[str, Any]

    @classmethod
    def parse(cls, kind: str, argument: str) -> "FlowerRule":
        name, _, options = (part.strip() for part in argument.partition(":"))
        # Shells strip quotes, so a bare word is text.
        options = re.sub(r"=\s*(?!true\b|false\b)([A-Za-z][\w-]*)", r'="\1"', options)
        options = re.sub('="(True|False)"', lambda match: f"={match[1].lower()}", options)
        try:
            parsed = tomllib.loads(f"options = {{{options}}}")["options"]
        except tomllib.TOMLDecodeError:
            parsed = None
        if parsed is None or not name.isidentifier():
            raise SettingError("partition", kind, "is not flwr:NAME:key=value,...", EXAMPLE)
        return cls(kind, name, parsed)

    def owners(self, labels: np.ndarray, clients: int, seed: int) -> np.ndarray:
        """Each sample's client, or NOBODY."""
        try:
            shares = self._shares(labels, clients, seed)
        except Exception as error:
            problem = str(error) if isinstance(error, FedmooError) else f"failed with {error!r}"
            raise SettingError("partition", self.kind, problem, EXAMPLE) from error
        owners = np.full(len(labels), NOBODY)
        for client, rows in enumerate(shares):
            if len(rows) == 0 or (owners[rows] != NOBODY).any():
                what = "samples of another client" if len(rows) else "no sample"
                raise SettingError("partition", self.kind, f"gives client {client} {what}", EXAMPLE)
            owners[rows] = client
        return owners

    def _shares(self, labels: np.ndarray, clients: int, seed: int) -> list[np.ndarray]:
        module = import_extra("hub", "flwr_datasets.partitioner")
        known = [n for n in module.__all__ if n != "Partitioner" and not n.startswith("Vertical")]
        if self.name not in known:
            raise FedmooError(f"names none of {', '.join(known)}")
        factory = getattr(module, self.name)
        supplied = {
            "num_partitions": clients,
            "partition_by": "label",
            "seed": integer_seed(seed, "partition") % 2**32,
        }
        accepted = inspect.signature(factory).parameters
        partitioner = factory(**{k: v for k, v in supplied.items() if k in accepted} | self.options)
        columns = {"row": np.arange(len(labels)), "label": labels}
        partitioner.dataset = import_extra("hub", "datasets").Dataset.from_dict(columns)
        if (count := partitioner.num_partitions) != clients:
            raise FedmooError(f"makes {count} partitions; set num-partitions={count}")
        shares = map(partitioner.load_partition, range(clients))
        return [np.array(share[:]["row"], dtype=np.int64) for share in shares]
