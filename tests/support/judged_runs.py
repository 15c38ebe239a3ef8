"""Small runs whose validation scores steer them, and ways to break off or drive them."""

import json
from pathlib import Path

import pytest
from flwr.app import ArrayRecord, ConfigRecord
from patients import patients, save_patients

import fedmoo_app
from fedmoo_app.flower.strategy import FedMooStrategy
from fedmoo_app.runs.folder import weights_sha256
from fedmoo_app.server.server import Server

LATTICE = {"codec": "lattice", "downlink-codec": "lattice", "downlink": "selected"}


def noisy_patients(folder):
    """Few samples with many useless features, which a model soon overfits."""
    train, test = (patients(count, seed, 0.5, 30) for seed, count in enumerate((200, 60)))
    return {
        "dataset": save_patients(folder / "patients.npz", train, test),
        **{"num-partitions": 3, "n-ac": 3, "n-sc": 2, "validation-fraction": 0.4},
        **{"model": "mlp", "device": "cpu"},
    }


def run(config, **keywords):
    return fedmoo_app.run(config, log=len, **keywords)


def lines(summary):
    """Without what the clock decides."""
    text = Path(summary["folder"], "rounds.jsonl").read_text()
    return [json.loads(line) | {"seconds": 0} for line in text.splitlines()]


def outcome(summary):
    fields = ("weights_sha256", "rounds", "stop_reason", "saved_round", "pilot", "best", "test")
    return {name: summary.get(name) for name in fields} | {"bytes": summary["cost"]["total_bytes"]}


def resumed_after(rounds, config, folder):
    """The summary of a run that is interrupted after each of these rounds."""
    config, open_round = config | {"output-dir": str(folder), "resume": True}, Server.open_round
    for last in rounds:

        def interrupting(server, transport, last=last):
            current = open_round(server, transport)
            if server.rounds == last:
                raise KeyboardInterrupt
            return current

        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Server, "open_round", interrupting)
            run(config)
    return run(config)


def weights_of_own_loop(config, grid):
    """The digest of the arrays that a loop over the strategy's four hooks ends with."""
    strategy, arrays = FedMooStrategy(config, log=len), ArrayRecord()
    for number in range(1, config["num-server-rounds"] + 1):
        messages = strategy.configure_train(number, arrays, ConfigRecord(), grid)
        arrays = strategy.aggregate_train(number, grid.send_and_receive(messages))[0] or arrays
        messages = strategy.configure_evaluate(number, arrays, ConfigRecord(), grid)
        strategy.aggregate_evaluate(number, grid.send_and_receive(messages))
    return weights_sha256(arrays.to_torch_state_dict())


def smallest_limit(config, key):
    """What the refusal of a hopeless limit recommends."""
    with pytest.raises(fedmoo_app.SettingError) as refusal:
        run(config | {key: 1e-9})
    assert refusal.value.args[0] == key
    return refusal.value.args[-1]


def used(summary, key):
    cost = summary["cost"]
    amounts = {"budget-spend": cost["spend"], "budget-seconds": cost["modelled_seconds"]}
    return amounts.get(key, cost["total_bytes"] / 1e6)
