"""`fedmoo federation`, `federation-keys` and `federation-app`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.cli.arguments import Pairs, parse_pairs


def federation(
    pairs: Pairs = None,
    site: Annotated[
        list[str] | None,
        typer.Option(help='One site: its data\'s path, or "name=north data-path=PATH ...".'),
    ] = None,
    sites: Annotated[
        int, typer.Option(min=0, help="Instead, split `dataset` by `partition` into this many.")
    ] = 0,
) -> None:
    """Train on real SuperNodes on this machine, with TLS and node authentication."""
    from fedmoo_app.records.settings import parse_settings

    settings = parse_settings(parse_pairs(pairs))
    # Only now, so that a misspelt key does not wait for torch.
    from fedmoo_app.base.log import print_now
    from fedmoo_app.launch.sites_engine import run_federation
    from fedmoo_app.launch.stream import exit_on_sigterm

    exit_on_sigterm()
    run_federation(settings, site or [], sites, print_now)


def federation_keys(
    folder: Annotated[Path, typer.Argument(help="Where the files go.")],
    host: Annotated[
        list[str] | None, typer.Option(help="A name or address by which sites reach the server.")
    ] = None,
    site: Annotated[list[str] | None, typer.Option(help="A site that needs a key pair.")] = None,
) -> None:
    """Write a CA, a server certificate and site keys. Existing files are kept."""
    from fedmoo_app.launch.keys import KeyFolder

    if not (host or site):
        raise FedmooError("Give --host for the server's certificate, or --site for a site's key.")
    written = KeyFolder(folder).complete(host or [], site or [])
    print("\n".join(f"Wrote {path}" for path in written) or "All of these exist already.")


def federation_app(
    folder: Annotated[Path, typer.Argument(help="A new folder.")], pairs: Pairs = None
) -> None:
    """Write a Flower app of a few kilobytes, for sites that have this fedmoo installed."""
    from fedmoo_app.launch.staging import write_thin_app
    from fedmoo_app.records.settings import DEFAULTS, parse_settings

    key, equals, _ = str(folder).partition("=")
    if equals and key in DEFAULTS:
        raise FedmooError(
            f"{str(folder)!r} is run config, and the folder comes first. "
            f"Example: fedmoo federation-app app {shlex.quote(str(folder))}"
        )
    write_thin_app(parse_settings(parse_pairs(pairs)), folder)
    print(f"Wrote {folder}. Start it with: flwr run {shlex.quote(str(folder))} CONNECTION --stream")
