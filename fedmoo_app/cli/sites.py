"""The commands for real sites."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import counted, plain
from fedmoo_app.cli.arguments import Pairs, parse_pairs

_Installed = Annotated[Path, typer.Option(help="The `config` folder of federation-setup.")]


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
    from fedmoo_app.settings import parse_settings

    settings = parse_settings(parse_pairs(pairs))
    # Only now, so that a misspelt key does not wait for torch.
    from fedmoo_app.base.log import print_now
    from fedmoo_app.launch.progress_bar import with_bar
    from fedmoo_app.launch.sites_engine import run_federation
    from fedmoo_app.launch.stream import exit_on_sigterm

    exit_on_sigterm()
    with with_bar(print_now) as log:
        run_federation(settings, site or [], sites, log)


def federation_setup(
    folder: Annotated[Path, typer.Argument(help="Where the files go.")],
    host: Annotated[str, typer.Option(help="The name or address by which sites reach the server.")],
    site: Annotated[list[str], typer.Option(help="A site's name; repeat it for each.")],
    port: Annotated[int, typer.Option(min=1, max=65535, help="The proxy's.")] = 443,
    venv: Annotated[
        str, typer.Option(help="The environment in which each machine has fedmoo.")
    ] = "/opt/fedmoo/.venv",
    pin: Annotated[
        bool, typer.Option("--pin", help="Sites run their own fedmoo, whatever app is sent.")
    ] = False,
) -> None:
    """Write a folder for the server and one for each site: keys, units, proxy and installer."""
    from fedmoo_app.launch.deployment import Deployment

    written = Deployment(host, port, venv, pin).write(folder, site)
    print(
        f"Wrote {counted(len(written), 'file')}. Take {folder / 'server'} to the server and each "
        f"folder in {folder / 'sites'} to its site, by a private way.\nAt a site, set data-path in "
        "config/site.toml. Then run on each machine, the server first: sudo sh install.sh"
    )


def check_site(pairs: Pairs = None, folder: _Installed = Path("/etc/fedmoo")) -> None:
    """Test this site's data, key, pinning, connection, certificate, clock and registration."""
    from fedmoo_app.launch import checks

    _report(checks.check_site(folder, parse_pairs(pairs)))


def check_server(folder: _Installed = Path("/etc/fedmoo")) -> None:
    """Test that sites can reach this server, and that its control API is not exposed."""
    from fedmoo_app.launch import checks

    _report(checks.check_server(folder))


def _report(findings: Iterable[tuple[str, bool, str]]) -> None:
    faults = []
    for subject, is_fine, text in findings:
        print(plain(f"{'ok   ' if is_fine else 'WRONG'} {subject}: {text}"), flush=True)
        faults += [subject] * (not is_fine)
    if faults:
        raise FedmooError(f"Something is wrong with: {', '.join(faults)}.")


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
    from fedmoo_app.settings import DEFAULTS, parse_settings

    key, equals, _ = str(folder).partition("=")
    if equals and key in DEFAULTS:
        raise FedmooError(
            f"{str(folder)!r} is run config, and the folder comes first. "
            f"Example: fedmoo federation-app app {shlex.quote(str(folder))}"
        )
    write_thin_app(parse_settings(parse_pairs(pairs)), folder)
    print(f"Wrote {folder}. Start it with: flwr run {shlex.quote(str(folder))} CONNECTION --stream")
