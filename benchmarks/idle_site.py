"""What an idle site costs on the wire: `python -m benchmarks.idle_site [SUPERNODE SUPERLINK]`.

Each of the two is `fedmoo`, the default, or `flower`. It takes 13 minutes, and little CPU time.
"""

import sys
import time
from unittest.mock import patch

from benchmarks.counting_proxy import CountingProxy
from fedmoo_app.launch import superlink, supernodes
from fedmoo_app.launch.stream import exit_on_sigterm
from fedmoo_app.records.site_config import parse_site_config

# Without the long poll, the pauses reach their full length after 450 s.
_SETTLING_SECONDS, _SECONDS = 480, 270
_FLOWERS = "from flwr.{0}.cli import flower_{0}\n\nflower_{0}()"


def main(node: str = "fedmoo", link: str = "fedmoo") -> None:
    exit_on_sigterm()
    for whose, module, role in ((node, supernodes, "supernode"), (link, superlink, "superlink")):
        if whose == "flower":
            patch.object(module, "_PROGRAM", _FLOWERS.format(role)).start()
    proxy, site = CountingProxy(), parse_site_config({"data-path": "unread.npz"})
    with (
        superlink.scratch_folder() as scratch,
        supernodes.local_federation(scratch, scratch, [site], proxy),
    ):
        time.sleep(_SETTLING_SECONDS)
        before = proxy.wire
        time.sleep(_SECONDS)
        rate = (proxy.wire - before) / _SECONDS
    print(f"{rate:.1f} bytes a second, or {rate * 86_400 / 1e6:.1f} MB a day")


if __name__ == "__main__":
    main(*sys.argv[1:])
