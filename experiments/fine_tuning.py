"""Fine-tuning within a budget: kinds of adapter, and default plans against their references.

python experiments/fine_tuning.py DATA RUNS kinds|averaging|encoders|language [--seeds N]

Each run has a folder in RUNS, so an interrupted script goes on where it stopped. `kinds` and
`averaging` hold out an eighth of the training samples, and never read a test set.
"""

import argparse
import hashlib
import json
import random
import statistics
from pathlib import Path
from unittest import mock

import peft
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

import fedmoo_app
from fedmoo_app.backends.autograd import Autograd
from fedmoo_app.tasks.networks import blueprint, trainable

HERE = Path(__file__).parent
RESULTS = HERE / "results" / "fine-tuning.jsonl"
ENCODER = {"model": "hf:sentence-transformers/all-MiniLM-L6-v2", "num-partitions": 20}
SST2 = ENCODER | {"dataset": "sst2", "text-column": "text", "partition": "dirichlet:0.5"}
BC5CDR = ENCODER | {"dataset": "bc5cdr", "task": "token-classification"}
STSB = ENCODER | {"dataset": "stsb", "task": "regression", "label-column": "score"}
STSB |= {"text-column": "sentence1,sentence2"}
TOP = {"dataset": "top", "task": "language-model"}
SMOL, DISTIL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct", "hf:distilbert/distilgpt2"

UNPLANNED = {
    **{"selector": "cyclic", "downlink": "selected", "eval-every": 0, "lambda": 0.0},
    **{"optimizer": "adamw", "schedule": "cosine", "clip-gradient": 1.0},
    **{"precision": "frozen-16-bit", "baselines": False},
}
# 4,096 samples.
TUNING = UNPLANNED | {
    **{"n-ac": 20, "n-sc": 1, "num-server-rounds": 32, "local-steps": 16, "batch-size": 8},
    **{"validation-fraction": 0.0, "eval-clients": 0},
}
# 8,192 samples each.
REFERENCE = UNPLANNED | {"trainable": "lora:8", "n-sc": 2, "num-server-rounds": 64}
REFERENCE |= {"warmup-rounds": 4, "local-steps": 4, "batch-size": 16}
POOLED = UNPLANNED | {
    **{"trainable": "lora:8", "partition": "iid", "num-partitions": 1, "n-ac": 1, "n-sc": 1},
    **{"num-server-rounds": 16, "warmup-rounds": 2, "local-steps": 64, "batch-size": 8},
}
# A change to the adapters, their rank, the rates to try at the first budget, and the budgets.
KINDS = {
    "LoRA, rank 1": ("lora", 1, (0.003, 0.006), (0.3, 0.1, 1)),
    "LoRA, rank 4": ("lora", 4, (0.0015, 0.003), (1, 0.3)),
    "LoRA on all layers, rank 1": ("all-layers", 1, (0.003,), (0.3,)),
    "frozen A, rank 8": ("frozen-a", 8, (0.005, 0.01, 0.02), (0.3, 1)),
    "cores of 32 x 32": ("cores", 32, (0.003, 0.01, 0.02), (0.3, 0.1, 1)),
    "top-k of LoRA, rank 4": ("top-k", 4, (0.003,), (1, 0.3)),
}


class Core(nn.Module):
    """B = U R, where only the square R trains (LoRA-XS, Balazy et al., 2024)."""

    def __init__(self, left):
        super().__init__()
        self.register_buffer("left", left.contiguous(), persistent=False)

    def forward(self, core):
        return self.left @ core

    def right_inverse(self, weight):
        return self.left.T @ weight


def adapters_of(kind):
    """The product has only plain LoRA, so the others change its adapters after they are added."""
    usual = peft.LoraConfig

    def on_all_layers(**given):
        return usual(**given | {"target_modules": ".*layer.*(query|key|value|dense)"})

    def freeze_around(head, module, rank, only_called):
        with mock.patch.object(
            peft, "LoraConfig", on_all_layers if kind == "all-layers" else usual
        ):
            trainable.freeze_around(head, module, rank, only_called)
        layers = [each for each in module.modules() if hasattr(each, "lora_A")]
        for layer in layers * (kind in ("frozen-a", "cores")):
            first, second = layer.lora_A["default"], layer.lora_B["default"]
            first.requires_grad_(False)
            if kind == "cores":
                left, _, right = torch.linalg.svd(layer.get_base_layer().weight, False)
                first.weight.data = right[:rank].clone()
                register_parametrization(second, "weight", Core(left[:, :rank]))

    return mock.patch.object(blueprint, "freeze_around", freeze_around)


def within(megabytes):
    return {
        "codec": "lattice",
        "downlink-codec": "lattice",
        "pace-mb": megabytes,
        "upload-share": 0.4,
    }


def name_of(config, kind):
    return hashlib.sha256(json.dumps([config, kind], sort_keys=True).encode()).hexdigest()[:16]


class Study:
    def __init__(self, data, runs, seeds):
        self.data, self.runs, self.seeds = data, runs, range(seeds)

    def run(self, config, kind="lora", **measured):
        name, lines = name_of(config, kind), RESULTS.read_text().splitlines()
        if stored := [each for each in map(json.loads, lines) if each["id"] == name]:
            return stored[0]
        is_tuning = config["dataset"].endswith("-tuning")
        places = {"data_dir": self.runs if is_tuning else self.data, "output_dir": self.runs / name}
        with adapters_of(kind):
            summary = fedmoo_app.run(config, resume=True, engine="local", **places)
        kept = {key: summary.get(key) for key in ("parameters", "rounds", "validation", "test")}
        result = {"id": name, "kind": kind, "config": config, **kept, **measured}
        result["bytes"] = summary["cost"]["total_bytes"]
        with RESULTS.open("a") as file:
            print(json.dumps(result), file=file)
        return result

    def for_tuning(self, job):
        """Its test set is an eighth of the training samples."""
        (source,) = (self.data / job["dataset"]).glob("train.*")
        lines = source.read_text().splitlines(keepends=True)
        header = lines[: source.suffix == ".csv"]
        random.Random(0).shuffle(rows := lines[len(header) :])
        (folder := self.runs / f"{job['dataset']}-tuning").mkdir(parents=True, exist_ok=True)
        for split, own in (("test", rows[: len(rows) // 8]), ("train", rows[len(rows) // 8 :])):
            if not (path := folder / f"{split}{source.suffix}").exists():
                path.write_text("".join(header + own))
        return job | TUNING | {"dataset": folder.name}

    def best_rate(self, config, rates, kind="lora", split="validation"):
        runs = {rate: self.run(config | {"learning-rate": rate}, kind) for rate in rates}
        return {"learning-rate": min(rates, key=lambda rate: runs[rate][split]["loss"])}

    def repeated(self, config):
        return [self.run(config | ({"seed": seed} if seed else {})) for seed in self.seeds]

    def kinds(self):
        figure, job = Figure((8, 4), layout="constrained"), self.for_tuning(BC5CDR)
        axes = figure.subplots()
        for name, (kind, rank, rates, budgets) in KINDS.items():
            configs = [job | {"trainable": f"lora:{rank}"} | within(each) for each in budgets]
            if kind == "top-k":
                # An entry takes 48 bits, and these shares spend 40% of the bytes.
                configs = [
                    each | {"codec": f"topk:{0.053 * each['pace-mb']:.2g}"} for each in configs
                ]
            rate = self.best_rate(configs[0], rates, kind, "test")
            runs = sorted(
                (self.run(each | rate, kind) for each in configs), key=lambda r: r["bytes"]
            )
            for run in runs:
                print_row(name, f"{run['parameters']:,}", [run], ("loss", "f1"))
            sizes, losses = [run["bytes"] / 1e6 for run in runs], [r["test"]["loss"] for r in runs]
            axes.plot(sizes, losses, marker="o", label=name)
        cold = job | within(0.3) | {"trainable": "lora:4", "learning-rate": 0.003}
        for name, keys in (
            ("a high rate", {"learning-rate": 0.01}),
            ("a constant rate", {"schedule": "constant", "weight-average": 0.75}),
        ):
            print_row(name, "", [self.run(cold | keys)], ("loss", "f1"))
        for rate in (0.005, 0.01):
            warmed = job | within(1) | {"trainable": "lora:4", "warmup-rounds": 3}
            print_row("warmed up", "", [self.run(warmed | {"learning-rate": rate})], ("loss", "f1"))
        exact = self.run(job | {"trainable": "lora:4", "learning-rate": 0.003})
        label = f"LoRA, rank 4, in float32 ({exact['bytes'] / 1e6:.0f} MB)"
        axes.axhline(exact["test"]["loss"], color="grey", linestyle=":", label=label)
        axes.set(xscale="log", xlabel="traffic in MB", ylabel="loss on held-out sentences")
        axes.set_xticks([0.1, 0.3, 1], ["0.1", "0.3", "1"])
        figure.legend(loc="outside right upper", frameon=False, fontsize="small")
        figure.savefig(HERE.parent / "docs" / "figures" / "adapters.png", dpi=130)

    def averaging(self):
        """How far the product of the mean factors is from the mean of the clients' products."""
        job = self.for_tuning(SST2) | {"partition": "dirichlet:0.1", "n-sc": 4}
        job |= {"num-server-rounds": 16, "local-steps": 8}
        changes, cohort, errors = Autograd.changes, [], []

        def watched(backend, start, team):
            found = changes(backend, start, team)
            cohort.extend(factors(backend.model, start.weights + each) for each in found)
            if len(cohort) == job["n-sc"]:
                errors.append(averaging_error(factors(backend.model, start.weights), cohort))
                cohort.clear()
            return found

        with mock.patch.object(Autograd, "changes", watched):
            run = self.run(job | {"trainable": "lora:4", "learning-rate": 0.0026}, errors=errors)
        print(f"The error is {min(run['errors']):.1%} to {max(run['errors']):.1%} of the update.")
        print_row("SST-2", "LoRA, rank 4", [run], ("loss", "accuracy"))
        exact = self.run(job | {"trainable": "lora:8", "learning-rate": 0.01}, "frozen-a")
        print_row("SST-2", "frozen A, rank 8", [exact], ("loss", "accuracy"))

    def encoders(self):
        for job, megabytes, metric in ((SST2, 1, "accuracy"), (BC5CDR, 2, "f1"), (STSB, 2, "r2")):
            planned = self.repeated(job | {"budget-mb": megabytes})
            print_row(job["dataset"], "planned", planned, [metric])
            rate = self.best_rate(job | POOLED, (0.0015, 0.003))
            print_row(job["dataset"], "pooled", self.repeated(job | POOLED | rate), [metric])

    def language(self):
        """The references' rate is chosen with the smaller model, on a quarter of the samples."""
        job, metrics = TOP | {"model": SMOL}, ("loss", "exact_match")
        splits = {
            "by domain": ({"partition": "site:domain"}, 8),
            "IID": ({"num-partitions": 20}, 20),
        }
        for name, (split, _) in splits.items():
            print_row(name, "planned", self.repeated(job | split | {"budget-mb": 2}), metrics)
        short = self.for_tuning(TOP) | REFERENCE | {"model": DISTIL, "num-server-rounds": 16}
        rate = self.best_rate(short | {"num-partitions": 20}, (0.002, 0.005, 0.012), split="test")
        for name, (split, clients) in splits.items():
            reference = job | split | REFERENCE | rate | {"n-ac": clients, "eval-clients": 1}
            print_row(name, "reference", self.repeated(reference), metrics)
        pooled = job | POOLED | {"learning-rate": rate["learning-rate"] / 2}
        print_row("all", "pooled", self.repeated(pooled), metrics)
        still = {"num-server-rounds": 1, "local-steps": 1, "learning-rate": 1e-20}
        print_row("all", "untuned base", [self.run(pooled | still)], metrics)


def factors(model, weights):
    """Each adapter's A and B."""
    tensors = model.trainable
    parts = torch.tensor(weights).split([each.numel() for each in tensors.values()])
    own = {name: part.view_as(tensors[name]) for name, part in zip(tensors, parts, strict=True)}
    return [(own[name], own[name.replace("_A.", "_B.")]) for name in own if ".lora_A." in name]


def averaging_error(start, cohort):
    """Relative to the exact mean's update, with the clients weighted equally."""
    error = update = 0.0
    for (a, b), *trained in zip(start, *cohort, strict=True):
        firsts, seconds = map(torch.stack, zip(*trained, strict=True))
        exact = (seconds @ firsts).mean(dim=0)
        error += (seconds.mean(dim=0) @ firsts.mean(dim=0) - exact).square().sum().item()
        update += (exact - b @ a).square().sum().item()
    return round((error / update) ** 0.5, 4)


def print_row(data, method, runs, metrics):
    def summarised(values):
        spread = f" ± {statistics.stdev(values):.3f}" if values[1:] else ""
        return f"{statistics.fmean(values):.3f}{spread}"

    cells = [summarised([run["test"][metric] for run in runs]) for metric in metrics]
    cells.append(f"{statistics.fmean(run['bytes'] for run in runs) / 1e6:.2f}")
    rate = runs[0]["config"].get("learning-rate", "planned")
    print(f"| {data} | {method} | {rate} | {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("part", choices=["kinds", "averaging", "encoders", "language"])
    parser.add_argument("--seeds", type=int, default=1)
    given = parser.parse_args()
    getattr(Study(given.data.absolute(), given.runs.absolute(), given.seeds), given.part)()
