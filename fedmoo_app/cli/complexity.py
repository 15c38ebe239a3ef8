"""`fedmoo complexity`."""

import contextlib
import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from fedmoo_app.base.text import plain
from fedmoo_app.cli.arguments import AsJson

FORMAT = 1


def complexity(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="A built-in name or a path.")],
    embedding: Annotated[
        str, typer.Option(help="pca-tsne, autoencoder, or none: the features as they are.")
    ] = "pca-tsne",
    data_dir: Annotated[str, typer.Option(help="Where datasets lie or are downloaded to.")] = "",
    label_column: Annotated[str, typer.Option(help="A table's column of classes.")] = "label",
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
    as_json: AsJson = False,
) -> None:
    """Measure how much a dataset's classes overlap: CSG, AULS and cmsAULS."""
    from fedmoo_app.data.loading import load_dataset
    from fedmoo_app.surrogate.paper.complexity import ceiling, dataset_complexity

    with contextlib.redirect_stdout(sys.stderr):
        data = load_dataset(dataset, data_dir, label_column=label_column)
        scores = asdict(dataset_complexity(data, embedding, seed))
    if as_json:
        about = {"dataset": data.name, "classes": data.num_classes, "embedding": embedding}
        print(json.dumps({"format": FORMAT, **about, "seed": seed, **scores}))
        return
    print(f"{plain(data.name)}: {data.num_classes} classes, embedding {embedding}, seed {seed}")
    for measure, most in asdict(ceiling(data.num_classes)).items():
        print(f"  {measure:<8} {scores[measure]:8.4f}   (0: separate classes; {most:g}: identical)")
