"""What masks cost as the cohort grows: `python -m benchmarks.mask_costs [COHORT ...]`.

One round of simulated clients on the local engine, with masks and without. The seconds are the
processor's, of the clients and the server together. The bytes are net: a masked update is shorter
than one of float32.
"""

import sys
import tempfile
import time

import fedmoo_app
from fedmoo_app.base.log import silent

_COHORTS = (10, 40, 200, 1000)


def main() -> None:
    # Compiles the kernels.
    _round(3, True)
    print("| cohort | added kB, each client | added ms, each client |")
    print("|---|---|---|")
    for cohort in map(int, sys.argv[1:] or _COHORTS):
        (plain_bytes, plain), (masked_bytes, masked) = _round(cohort, False), _round(cohort, True)
        kilobytes, added = (masked_bytes - plain_bytes) / 1e3 / cohort, (masked - plain) / cohort
        print(f"| {cohort:,} | {kilobytes:.1f} | {1e3 * added:.0f} |", flush=True)


def _round(cohort: int, is_masked: bool) -> tuple[int, float]:
    config = dict.fromkeys(("num-partitions", "n-ac", "n-sc"), cohort)
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        summary = fedmoo_app.run(
            config,
            num_server_rounds=1,
            eval_every=0,
            device="cpu",
            secure_aggregation=is_masked,
            output_dir=folder,
            log=silent,
        )
    assert not summary["skipped_rounds"]
    return summary["cost"]["up_bytes"] + summary["cost"]["down_bytes"], time.process_time() - began


if __name__ == "__main__":
    main()
