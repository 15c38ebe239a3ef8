"""The automatic lattice against float32 on two large models, with all else the same.

python experiments/large_models.py DATA [float32|lattice]

These are plain runs, since a sweep would score each model six times.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import fedmoo_app

RESULTS = Path(__file__).with_name("results") / "large-models.jsonl"
COMMON = {
    **{"num-partitions": 20, "n-ac": 20, "n-sc": 4, "selector": "cyclic", "downlink": "selected"},
    **{"validation-fraction": 0.0, "eval-every": 0, "eval-clients": 2, "schedule": "cosine"},
    **{"num-server-rounds": 20, "lambda": 0.0, "device": "cpu"},
}
JOBS = {
    "ResNet-18": {
        **{"dataset": "kannada-mnist.npz", "model": "resnet18", "local-steps": 4},
        **{"learning-rate": 0.05, "warmup-rounds": 2},
    },
    "LoRA": {
        **{"dataset": "sst2", "text-column": "text", "partition": "dirichlet:0.5"},
        **{"model": "hf:sentence-transformers/all-MiniLM-L6-v2", "trainable": "lora:4"},
        **{"optimizer": "adamw", "learning-rate": 0.005, "local-steps": 3, "batch-size": 16},
    },
}
CODECS = ("float32", "lattice")


def stored():
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    return {(each["job"], each["codec"], each["seed"]): each for each in map(json.loads, lines)}


def train(data, job, codec, seed):
    config = COMMON | JOBS[job] | {"codec": codec, "downlink-codec": codec, "seed": seed}
    with tempfile.TemporaryDirectory() as folder:
        summary = fedmoo_app.run(config, data_dir=data, output_dir=folder)
    kept = {key: summary[key] for key in ("parameters", "rounds", "test", "cost")}
    with RESULTS.open("a") as file:
        print(json.dumps({"job": job, "codec": codec, "seed": seed, **kept}), file=file)


def main(data, *codecs):
    for seed in range(3):
        for job in JOBS:
            for codec in codecs or CODECS:
                if (job, codec, seed) not in stored():
                    train(data, job, codec, seed)
    for job in JOBS:
        for codec in codecs or CODECS:
            runs = [stored()[job, codec, seed] for seed in range(3)]
            scores = [run["test"]["accuracy"] for run in runs]
            megabytes = statistics.fmean(run["cost"]["total_bytes"] for run in runs) / 1e6
            spread = f"{statistics.fmean(scores):.4f} ± {statistics.stdev(scores):.4f}"
            print(f"| {job} | {codec} | {spread} | {megabytes:,.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
