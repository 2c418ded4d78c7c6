"""Drive agents through real proxies while everything around them fails, and check the invariants."""

import argparse
import asyncio
import os
import sys
import tempfile
from pathlib import Path

from tests.integration.programs import TOOLS
from tests.stress import report
from tests.stress.simulation import Simulation
from tests.stress.stores import STORES


async def simulate(store, requests, seed):
    print(f"\n{store}, seed {seed}\n{report.HEADING}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        simulation = Simulation(
            store, Path(folder), requests, seed, lambda s: print(report.row(s), flush=True)
        )
        violations = await simulation.run()
    print(*(f"{count:9} {name}" for name, count in sorted(simulation.seen.items())), sep="\n")
    print(*map(report.story, violations), sep="\n")
    print(f"{store}: {len(violations)} violations in {simulation.requests} requests", flush=True)
    return violations


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stress", description=__doc__)
    parser.add_argument("--requests", type=int, default=5000, help="at least so many for each store")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--store", choices=STORES, help="default: each in turn")
    options = parser.parse_args()
    os.environ["PATH"] = f"{TOOLS / 'conda/bin'}{os.pathsep}{os.environ['PATH']}"
    stores = [options.store] if options.store else STORES
    return any([asyncio.run(simulate(store, options.requests, options.seed)) for store in stores])  # noqa: C419


sys.exit(main())
