"""`fedmoo-pinned-clientapp`: Flower's `flwr-clientapp`, but it runs the installed fedmoo, whatever
app the server sends. A site puts it on its SuperNode's PATH under Flower's name.
"""

import os

from fedmoo_app.base.plugins import TRUSTED_MODULES


def main() -> None:
    from flwr.supernode.cli import flwr_clientapp
    from flwr.supernode.runtime import run_clientapp

    from fedmoo_app.client_app import app

    os.environ.setdefault(TRUSTED_MODULES, "")
    # Flower has no option for this. Should it rename either, this fails and runs nothing.
    replacements = {
        "get_load_client_app_fn": lambda **_: lambda *_: app,
        "install_app_dependencies": _refuse_dependencies,
    }
    for name, replacement in replacements.items():
        getattr(run_clientapp, name)
        setattr(run_clientapp, name, replacement)
    flwr_clientapp()


def _refuse_dependencies(*_: object, **__: object) -> None:
    raise RuntimeError("A pinned site installs nothing that an app asks for.")
