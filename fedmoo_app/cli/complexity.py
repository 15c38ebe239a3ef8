"""`fedmoo complexity`."""

import contextlib
import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from fedmoo_app.cli.arguments import AsJson
from fedmoo_app.report.page import Page, Paragraph, Table
from fedmoo_app.report.render.terminal import as_lines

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
    about_text = (
        f"The dataset {data.name} has {data.num_classes} classes. Their overlap was measured with "
        f"the embedding {embedding} and seed {seed}."
    )
    columns = {"measure": "", "value": ".4f", "separate classes": "g", "identical classes": "g"}
    limits = asdict(ceiling(data.num_classes))
    rows = [[measure, scores[measure], 0, most] for measure, most in limits.items()]
    page = Page.of(Paragraph(about_text), Table("complexity", "", columns, rows))
    print("\n".join(as_lines(page)))
