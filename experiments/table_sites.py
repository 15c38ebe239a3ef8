"""Trees and a linear model on four real SuperNodes, one of them restarted, against a simulation.

    python experiments/table_sites.py DATA_FOLDER [MODEL ...]

The sites are the four hospitals of `heart/`, as light sites. No rows are held out for validation,
because a site would draw other ones than a simulation does. It prints one line of JSON a model.
"""

import csv
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

import fedmoo_app
from fedmoo_app.base.log import silent
from fedmoo_app.launch.superlink import free_port, supervised

KEYS = {"validation-fraction": 0, "min-category-rows": 5, "num-server-rounds": 40}
SCORES = ("accuracy", "auc", "loss")


def write_sites(data, folder):
    for split in ("train", "test"):
        rows = list(csv.DictReader((data / f"{split}.csv").read_text().splitlines()))
        for name in {row["hospital"] for row in rows}:
            (folder / name).mkdir(exist_ok=True)
            with (folder / name / f"{split}.csv").open("w") as file:
                columns = [each for each in rows[0] if each != "hospital"]
                writer = csv.DictWriter(file, columns, extrasaction="ignore")
                writer.writeheader()
                writer.writerows(row for row in rows if row["hospital"] == name)
    return sorted(folder.iterdir())


def echo_until(process, text):
    for line in process.stdout:
        print(line, end="", file=sys.stderr)
        if text in line:
            break


def restarted(process, folder):
    """Ends one SuperNode, and starts it again once the server has noticed."""
    children = psutil.Process(process.pid).children()
    node = next(each for each in children if "--superlink" in each.cmdline())
    command, environment = node.cmdline(), node.environ() | {"FLWR_HOME": str(folder / "again")}
    command = command[command.index("-c") - 2 :]
    command[command.index("--port") + 1] = str(free_port())
    # Its supervisor takes the node config away with it.
    place = command.index("--node-config") + 1
    command[place] = shutil.copy(command[place], folder / "again.toml")
    node.terminate()
    echo_until(process, "is away")
    return supervised(list(map(str, command)), environment, folder, subprocess.DEVNULL)


def on_sites(sites, config, folder):
    command = [sys.executable, "-m", "fedmoo_app", "federation", f"output-dir={folder / 'run'}"]
    command += [f"{key}={value}" for key, value in config.items()]
    for site in sites:
        command += ["--site", f"data-path={site} light=true"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            echo_until(process, "Run folder")
            with restarted(process, folder):
                sys.stderr.writelines(process.stdout)
        finally:
            process.terminate()
    lines = map(json.loads, (folder / "run/rounds.jsonl").read_text().splitlines())
    missed = sum(len(line["cohort"]) - len(line["failures"]) < len(sites) for line in lines)
    return json.loads((folder / "run/summary.json").read_text()), missed


def compare(data, model):
    with tempfile.TemporaryDirectory() as scratch:
        folder, config = Path(scratch), KEYS | {"model": model}
        # Some hospitals have values that only a few rows share, so exact sums need masks.
        config["secure-aggregation"] = model == "linear"
        real, missed = on_sites(write_sites(data, folder), config, folder)
        keys = {"dataset": data, "partition": "site:hospital", "output_dir": folder / "simulated"}
        simulated = fedmoo_app.run(config, log=silent, **keys)
    return {
        "model": model,
        "rounds": real["rounds"],
        "rounds_without_a_site": missed,
        "most_kb": max(own["down_bytes"] + own["up_bytes"] for own in real["clients"].values())
        / 1e3,
        **{name: [each["test"][name] for each in (real, simulated)] for name in SCORES},
    }


if __name__ == "__main__":
    for name in sys.argv[2:] or ("linear", "trees"):
        print(json.dumps(compare(Path(sys.argv[1]).absolute() / "heart", name)), flush=True)
