"""`ServerCodec` and `ClientCodec`, which turn mappings of arrays into bytes and back."""

import io
from collections.abc import Collection, Hashable, Mapping
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.codecs.arrays.endpoints import (
    ALWAYS_ALLOWED_BYTES,
    MODELS_ON_SERVER,
    Download,
    Request,
    ServerEnd,
)
from fedmoo_app.codecs.arrays.payloads import PayloadError, decoding
from fedmoo_app.codecs.arrays.tensors import SMALLEST_MODEL, STORAGE, Form, Record, Tensor

Arrays = dict[str, NDArray[Any]]


class ServerCodec:
    """The server's side: it encodes models for clients, and decodes their replies.

    Arrays whose names match a pattern in `exact` are never rounded. Replies can be decoded for
    the last `pending_models` different models, of which it keeps exact copies. One thread at a
    time may use an instance.
    """

    def __init__(self, exact: Collection[str] = (), pending_models: int = MODELS_ON_SERVER) -> None:
        if not isinstance(pending_models, int) or pending_models < 1:
            problem = "it must be a positive whole number"
            raise SettingError("pending_models", pending_models, problem, 20)
        self._exact, self._pending_models = patterns(exact), pending_models
        self._end = ServerEnd(self._exact)
        # The models that await a reply, by their receipts and the oldest first, with their clients.
        self._pending: dict[str, tuple[Download, set[Hashable]]] = {}
        self._receipts: dict[Hashable, str] = {}
        self._latest: Record = {}

    def encode(self, arrays: Mapping[str, ArrayLike], client: Hashable = 0) -> bytes:
        """Return the delta from the model that was last encoded for `client`, or a whole model."""
        self._latest = record = _record(arrays, self._latest)
        is_model = sum(each.size for each in record.values()) >= SMALLEST_MODEL
        outgoing = self._end.prepare("", record, is_model)
        download = self._end.download(client, {"": outgoing})
        self._stop_waiting(client)
        self._receipts[client] = receipt = download.receipt
        entry = self._pending.pop(receipt, None) or (download._replace(sections={}), set())
        entry[1].add(client)
        self._pending[receipt] = entry
        most = max(self._pending_models, ALWAYS_ALLOWED_BYTES // (outgoing.stored.exact_nbytes + 1))
        while len(self._pending) > most:
            del self._pending[next(iter(self._pending))]
        return download.payload(download.terms._replace(exact=self._exact))

    def decode(self, payload: bytes, client: Hashable = 0) -> Arrays:
        """Return the arrays of the client's reply to the model that was last encoded for it."""
        if client not in self._receipts:
            raise FedmooError(f"No reply is awaited from the client {client!r}.")
        if not (entry := self._pending.get(self._receipts[client])):
            raise PayloadError(
                f"The reply of {client!r} answers a model that is no longer kept. Raise "
                f"pending_models={self._pending_models} to the number that await replies at once."
            )
        records = self._end.decode(payload, entry[0])
        with decoding("reply"):
            arrays = _arrays(records[""])
        self._stop_waiting(client)
        return arrays

    def reset(self, client: Hashable = 0) -> None:
        """Make the client's next payload a whole model, after it has missed one or restarted."""
        self._end.forget(client)
        self._stop_waiting(client)

    def _stop_waiting(self, client: Hashable) -> None:
        if entry := self._pending.get(receipt := self._receipts.pop(client, "")):
            entry[1].discard(client)
            if not entry[1]:
                del self._pending[receipt]


class ClientCodec:
    """A client's side: it decodes the server's models, and encodes its replies."""

    def __init__(self) -> None:
        self._request: Request | None = None

    def decode(self, payload: bytes) -> Arrays:
        """Raises PayloadError if the payload is corrupt, or if the client missed an earlier one."""
        self._request = Request(payload, self._request.kept if self._request else {})
        return _arrays(self._request.records[""])

    def encode(self, arrays: Mapping[str, ArrayLike]) -> bytes:
        """Return the reply to the model that was decoded last."""
        if self._request is None:
            raise FedmooError("A ClientCodec encodes replies, so it must first decode a model.")
        return self._request.reply(self._request.updates({"": _record(arrays, {})}))


def patterns(exact: Collection[str]) -> tuple[str, ...]:
    found = (exact,) if isinstance(exact, str) else exact
    if not isinstance(found, Collection) or not all(isinstance(each, str) for each in found):
        raise FedmooError(f'exact={exact!r}: it must be a list of names, such as ["*.centres"].')
    return tuple(found)


def _record(arrays: Mapping[str, ArrayLike], earlier: Record) -> dict[str, Tensor]:
    """Copy the arrays, since the caller may change them, unless `earlier` has a copy already."""
    if not isinstance(arrays, Mapping) or not all(isinstance(name, str) for name in arrays):
        raise FedmooError("The arrays must be a mapping with names as its keys.")
    record = {}
    for name, given in arrays.items():
        try:
            array = np.asarray(given)
            kind = array.dtype.name if array.dtype.name in STORAGE and array.dtype.isnative else ""
            if kind:
                form, data = Form(kind, array.shape, ""), np.ravel(array).view(np.uint8)
            else:
                np.save(buffer := io.BytesIO(), array, allow_pickle=False)
                form, data = Form("", (), ""), np.frombuffer(buffer.getvalue(), np.uint8)
        except (TypeError, ValueError, RuntimeError) as error:
            raise FedmooError(f"{name!r} is not an array that NumPy can store: {error}") from error
        known = earlier.get(name)
        is_known = known and known.form == form and np.array_equal(known.data, data)
        record[name] = known if known and is_known else Tensor(form, data.copy())
    return record


def _arrays(record: Record) -> Arrays:
    arrays = {}
    for name, tensor in record.items():
        if kind := tensor.form.kind:
            dtype = import_module("ml_dtypes").bfloat16 if kind == "bfloat16" else STORAGE[kind]
            arrays[name] = tensor.data.view(dtype).reshape(tensor.form.shape).copy()
        else:
            arrays[name] = np.load(io.BytesIO(tensor.data.data), allow_pickle=False)
    return arrays
