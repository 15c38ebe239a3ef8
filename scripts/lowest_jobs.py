"""A small job of each kind, for `scripts/lowest`: lowest_jobs.py LIGHT_ENVIRONMENT [JOB ...]

They need no network, and run in a temporary folder. Any that fails makes the exit status 1.
"""

import contextlib
import csv
import json
import os
import subprocess
import sys
import tempfile
import tomllib
import traceback
import zipfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
from packaging.requirements import Requirement
from packaging.version import Version

import fedmoo_app
from fedmoo_app.launch.isolation import offline_environment

ROOT = Path(__file__).resolve().parents[1]
SMALL = {"num-partitions": 4, "num-server-rounds": 6, "eval-every": 3, "device": "cpu"}
COUNTS = {"n-ac": 4, "n-sc": 3}
TABLE = {"dataset": "patients.csv", "label-column": "outcome"}
# The first step of `fedmoo check-site`; the others need a server.
CHECK_DATA = """
import sys
import fedmoo_app.client_app, fedmoo_app.flower.site_node
from fedmoo_app.launch.checks import _data
from fedmoo_app.records.site_config import parse_site_config
print(_data(parse_site_config({"data-path": sys.argv[1]}), {"label-column": "outcome"}))
"""
JOBS = {}


def job(function):
    JOBS[function.__name__.replace("_", "-")] = function
    return function


def write_data():
    import pandas as pd
    import pyarrow as pa
    import pyarrow.parquet as pq
    from PIL import Image
    from tiny_models import pictures, reviews

    rng, rows = np.random.default_rng(0), [["age", "pulse", "ward", "outcome"]]
    for row in range(360):
        age, pulse = rng.normal([40, 70], 6) + 20 * (row % 2)
        ward, outcome = ("jour", "nuit", "soirée")[row % 3], ("well", "ill")[row % 2]
        rows.append([round(age), None if row % 11 == 0 else round(pulse), ward, outcome])
    write_csv("patients.csv", rows)
    write_csv("windows.csv", rows, "cp1252")
    for number in range(3):
        write_csv(f"site-{number}.csv", [rows[0], *rows[1 + 120 * number :][:120]])
    write_csv("hub/train.csv", rows)
    write_workbook("patients.xlsx", rows)
    columns = {name: values for name, *values in zip(*rows, strict=True)}
    pq.write_table(pa.table(columns), "patients.parquet")
    pd.DataFrame(columns).to_stata("patients.dta", write_index=False, version=118)
    for number, (picture, label) in enumerate(zip(*pictures(150), strict=True)):
        path = Path(f"photos/{label}/{number}.{('png', 'jpg')[number % 2]}")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(path)
    texts, moods = reviews(120)
    np.savez("reviews.npz", x=texts, y=moods)


def write_csv(path, rows, encoding="utf-8"):
    Path(path).parent.mkdir(exist_ok=True)
    with Path(path).open("w", newline="", encoding=encoding) as file:
        csv.writer(file).writerows(rows)


def write_workbook(path, rows):
    """By hand, as none of the dependencies writes one."""

    def cell(value):
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        return "<c/>" if value is None else f"<c><v>{value}</v></c>"

    kinds = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    link = '<Relationships><Relationship Id="a" Type="{}/{}" Target="{}"/></Relationships>'
    sheets = '<sheets><sheet name="patients" sheetId="1" r:id="a"/></sheets>'
    sheet = "worksheets/sheet1.xml"
    cells = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("[Content_Types].xml", "<Types/>")
        book.writestr("_rels/.rels", link.format(kinds, "officeDocument", "xl/workbook.xml"))
        book.writestr("xl/workbook.xml", f'<workbook xmlns:r="{kinds}">{sheets}</workbook>')
        book.writestr("xl/_rels/workbook.xml.rels", link.format(kinds, "worksheet", sheet))
        book.writestr(f"xl/{sheet}", f"<worksheet><sheetData>{cells}</sheetData></worksheet>")


def command(*words):
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, check=False, timeout=900
    )
    printed = done.stdout + done.stderr
    assert done.returncode == 0, printed
    assert "Traceback" not in printed and "UserWarning" not in printed, printed
    return done.stdout


def fedmoo(*arguments, config=None, environment=sys.prefix):
    pairs = [f"{key}={value}" for key, value in (config or {}).items()]
    return command(Path(environment, "bin/fedmoo"), *arguments, *pairs)


def finished(folder):
    """A run outlives a report that fails and a round that is lost, so both are looked for."""
    summary = json.loads(Path(folder, "summary.json").read_bytes())
    assert summary["stop_reason"] in ("rounds", "budget"), summary["stop_reason"]
    assert summary["rounds"] and not summary["skipped_rounds"]
    assert Path(folder, "report.html").is_file(), "the run has no report"
    return summary


def train(config, least=None, counts=COUNTS):
    """`least` is for the task's main metric."""
    summary = finished(fedmoo_app.run(SMALL | counts | config)["folder"])
    assert least is None or summary["test"][summary["metric"]] >= least, summary["test"]
    return summary


@job
def bounds():
    """A bound below what the other packages allow would never be tried."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]
    above = []
    for text in (text for group in (project["dependencies"], *extras) for text in group):
        needed = Requirement(text)
        if not needed.marker or needed.marker.evaluate():
            (lowest,) = (each.version for each in needed.specifier if each.operator == ">=")
            if Version(found := version(needed.name)) != Version(lowest):
                above.append(f"the lowest to be had of {text} is {found}")
    assert not above, "\n".join(above)


@job
def help_pages(environment=sys.prefix):
    assert "federation" in fedmoo("--help", environment=environment)
    assert "code" in fedmoo("--version", environment=environment)
    for name in ("run", "predict", "federation", "federation-setup", "surrogate fit"):
        assert "Usage" in fedmoo(*name.split(), "--help", environment=environment)
    assert "Usage" in command(Path(environment, "bin/flwr"), "run", "--help")


@job
def tables():
    files = ("patients.csv", "windows.csv", "patients.xlsx", "patients.parquet", "patients.dta")
    runs = [train(TABLE | {"dataset": file}, 0.9) for file in files]
    assert len({run["weights_sha256"] for run in runs}) == 1


@job
def images():
    train({"dataset": "photos", "num-server-rounds": 20, "augment": "flip,crop"}, 0.9)
    train({"dataset": "digits", "model": "resnet18-gn", "samples-per-client": 8, "n-sc": 1})


@job
def own_model():
    """It has a frozen parameter and an unused one."""
    config = {"dataset": "photos", "model": "user_code:Viewing"}
    train(config, 0.9)
    assert train(config | {"privacy": "sample", "epsilon": 4})["privacy"]["private"]


@job
def rotated_images():
    from PIL import Image

    exif = Image.Exif()
    exif[0x0112] = 6
    for number in range(40):
        path = Path(f"rotated/{number % 2}/{number}.tif")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (16, 8), number).save(path, exif=exif)
    model = fedmoo_app.load_model(train({"dataset": "rotated", "model": "mlp"})["folder"])
    assert model.preprocess(["rotated/0/0.tif"]).shape[1:] == (1, 16, 8)


@job
def built_in_datasets():
    """Their readers would download, so this only imports them."""
    from torchvision import datasets

    assert datasets.MNIST and datasets.SVHN


@job
def regression():
    config = {"task": "regression", "label-column": "age", "num-server-rounds": 20}
    train(TABLE | config, 0.5)


@job
def lattice():
    train(TABLE | {"codec": "lattice", "downlink-codec": "lattice"}, 0.9)


@job
def methods():
    train(TABLE | {"correction": "scaffold", "personalise": "finetune", "baselines": True}, 0.9)
    train(TABLE | {"constraints": "parity:ward<=0.2", "client-costs": "lognormal:1", "n-ac": 3})
    train(TABLE | {"aggregator": "mgda", "selector": "divfl"}, 0.9)


@job
def resume():
    first = train(TABLE | {"num-server-rounds": 3, "output-dir": "resumed"})
    resumed = train(TABLE | {"output-dir": first["folder"], "resume": True})
    assert resumed["weights_sha256"] == train(TABLE)["weights_sha256"]


@job
def plan_counts():
    config = {"dataset": "digits", "num-partitions": 8, "plan-scope": "counts"}
    assert train(config, counts={})["plan"]["front"]
    for clients in (2, 3):
        assert fedmoo_app.plan(SMALL | TABLE, num_partitions=clients)["front"]
    for regressor in ("linear", "xgboost", "tree", "adaboost", "svm", "mlp"):
        assert fedmoo_app.plan(SMALL, dataset="digits", regressor=regressor)["front"]


@job
def plan_whole_run():
    config = {"dataset": "digits", "plan-scope": "all", "budget-mb": 0.3, "device": "cpu"}
    summary = finished(fedmoo_app.run(config)["folder"])
    assert summary["plan"]["scope"] == "all" and summary["test"]["accuracy"] > 0.8


@job
def client_privacy():
    for selected in (30, 60):
        crowd = {"num-partitions": 60, "n-ac": 60, "n-sc": selected}
        spent = train(TABLE | crowd | {"privacy": "client", "epsilon": 8})["privacy"]
        assert 0 < spent["epsilon"] <= 8


@job
def sample_privacy():
    assert 0 < train(TABLE | {"privacy": "sample", "epsilon": 4})["privacy"]["epsilon"] <= 4
    assert train({"dataset": "photos", "privacy": "sample", "epsilon": 4})["privacy"]["private"]


@job
def secure_aggregation():
    train(TABLE | {"secure-aggregation": True}, 0.9)


@job
def use_a_model():
    run = train(TABLE)["folder"]
    assert len(fedmoo("predict", run, "patients.xlsx").splitlines()) == 361
    assert json.loads(fedmoo("evaluate", run, "patients.parquet", "--json"))["accuracy"] > 0.9
    fedmoo("export", run, "exported")
    assert Path("exported/model.onnx").is_file()
    fedmoo("report", run, "--output", "page.html", "--figures", "figures")
    assert {path.suffix for path in Path("figures").iterdir()} == {".png", ".pdf", ".csv"}


@job
def inspect():
    for file in ("windows.csv", "patients.xlsx"):
        assert "soirée" in fedmoo("inspect", file, "label-column=outcome")


@job
def pretrained():
    from tiny_models import image_model, text_model

    for data, model, trainable in (
        ("photos", image_model(Path("timm-base")), "head"),
        ("photos", image_model(Path("vit-base"), "vit"), "lora:2"),
        ("reviews.npz", text_model(Path("bert-base")), "head"),
        ("reviews.npz", "hf:bert-base", "lora:2"),
    ):
        run = Path(train({"dataset": data, "model": model, "trainable": trainable})["folder"])
        saved = fedmoo_app.load_model(run)
        assert saved.evaluate(data)["samples"]
        assert (saved.export(run / "exported") / "README.md").is_file()


@job
def hub():
    train(TABLE | {"dataset": "hf:hub", "partition": "flwr:IidPartitioner"}, 0.9)


@job
def tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(TABLE | {"tensorboard": True})["folder"]
    assert EventAccumulator(f"{run}/tensorboard").Reload().Tags()["scalars"]
    assert "logdir" in command(Path(sys.prefix, "bin/tensorboard"), "--help")


@job
def benchmark():
    """Its cases need datasets, so this only imports them."""
    command(sys.executable, "-c", "import opacus, benchmarks.privacy, benchmarks.run_pfl")


@job
def sweep():
    lines = [f"{key} = {json.dumps(value)}" for key, value in SMALL.items()]
    lines = ["format = 1", "[settings]", *lines, "[[runs]]", "n-ac = 4", "n-sc = [1, 2]"]
    Path("sweep.toml").write_text("\n".join(lines))
    fedmoo("sweep", "sweep.toml", "--output", "points.jsonl", "--cores", 1)
    assert len(Path("points.jsonl").read_bytes().splitlines()) == 2
    assert "n_sc" in fedmoo("table", "points.jsonl").replace("-", "_")
    fedmoo("report", "points.jsonl", "--output", "sweep.html")


@job
def flwr_run():
    config = SMALL | COUNTS | {"output-dir": str(Path("on-ray").absolute())}
    pairs = " ".join(f"{key}={json.dumps(value)}" for key, value in config.items())
    command(sys.executable, "-m", "fedmoo_app.launch.stream", ROOT, "--run-config", pairs)
    assert finished("on-ray")["weights_sha256"] == train({})["weights_sha256"]


@job
def federation():
    terms = ("", "light=true", "secure-aggregation=true")
    sites = [f"--site=data-path=site-{number}.csv {own}" for number, own in enumerate(terms)]
    config = {"label-column": "outcome", "num-server-rounds": 2, "n-ac": 3, "n-sc": 3}
    config |= {"secure-aggregation": "true", "downlink-codec": "lattice", "output-dir": "on-sites"}
    fedmoo("federation", *sites, config=config)
    assert len(finished("on-sites")["clients"]) == 3


@job
def deployment():
    fedmoo("federation-setup", "deployment", "--host", "127.0.0.1", "--site", "north")
    assert list(Path("deployment").rglob("ca.crt"))


@job
def light():
    """A site's training is in `federation`, which has the same versions."""
    help_pages(LIGHT)
    for data in ("windows.csv", "patients.xlsx", "photos"):
        assert "samples for training" in command(LIGHT / "bin/python", "-c", CHECK_DATA, data)


def main(names):
    if unknown := sorted({*names} - JOBS.keys()):
        sys.exit(f"There is no job {unknown[0]}. The jobs are {', '.join(JOBS)}.")
    sys.path.append(str(ROOT / "tests/support"))
    failed = []
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ |= {"FEDMOO_HOME": f"{scratch}/home", "XDG_CACHE_HOME": f"{scratch}/cache"}
        os.environ |= {"HF_HOME": f"{scratch}/hf", "HF_HUB_OFFLINE": "1"}
        os.environ.pop("RAY_ADDRESS", None)
        os.environ.pop("PYTHONPATH", None)
        os.environ |= offline_environment(Path(scratch, "private"))
        write_data()
        for name in names or JOBS:
            with Path(f"{name}.log").open("w+", encoding="utf-8") as log:
                try:
                    with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
                        JOBS[name]()
                    print(f"ok      {name}", flush=True)
                except Exception:
                    failed.append(name)
                    log.seek(0)
                    last_lines = "".join(log.readlines()[-10:])
                    print(f"FAILED  {name}\n{last_lines}{traceback.format_exc()}", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    LIGHT = Path(sys.argv[1]).absolute()
    main(sys.argv[2:])
