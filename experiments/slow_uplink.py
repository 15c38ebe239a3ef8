"""A real site uploads an update of 10 MB at 100 kbit/s: `python -m experiments.slow_uplink`.

It takes about 15 minutes, nearly all of them waiting.
"""

import json

import numpy as np

from benchmarks.counting_proxy import CountingProxy
from fedmoo_app.launch.staging import stage_app
from fedmoo_app.launch.stream import exit_on_sigterm, stream_run
from fedmoo_app.launch.superlink import scratch_folder
from fedmoo_app.launch.supernodes import local_federation
from fedmoo_app.records.site_config import parse_site_config
from fedmoo_app.settings import parse_settings

BITS_A_SECOND, FEATURES = 100_000, 19_600
JOB = {
    **{"sites": 1, "n-ac": 1, "n-sc": 1, "num-server-rounds": 1, "model": "mlp"},
    **{"codec": "float32", "eval-every": 0, "device": "cpu"},
}


def main():
    exit_on_sigterm()
    proxy, rng = CountingProxy(uplink=BITS_A_SECOND / 8), np.random.default_rng(0)
    with scratch_folder() as scratch:
        x = rng.normal(size=(60, FEATURES)).astype(np.float32)
        np.savez(scratch / "slow.npz", x_train=x, y_train=np.arange(60) % 2)
        site = parse_site_config({"data-path": str(scratch / "slow.npz")})
        settings = parse_settings(JOB | {"output-dir": str(scratch / "run")})
        stage_app(settings, scratch / "app", is_local=True)
        with local_federation(scratch, scratch, [site], proxy) as superlink:
            summary = stream_run(superlink, scratch / "app", [], print)
            line = json.loads((scratch / "run" / "rounds.jsonl").read_text())
    assert not line["failures"] and summary["cost"]["up_bytes"] >= 10**7
    print(
        f"The site sent {summary['cost']['up_bytes']:,} bytes in {line['site_seconds']['slow']} s. "
        f"The proxy counted {proxy.requests['push-object']:,} bytes in its uploads."
    )


if __name__ == "__main__":
    main()
