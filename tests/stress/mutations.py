"""Breaks each invariant on purpose, in a copy of the source, and expects the simulation to say so."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.integration.programs import TOOLS
from tests.stress import invariants

ROOT = Path(__file__).parents[2]


class Mutation(NamedTuple):
    invariant: str
    what: str
    path: str
    old: str
    new: str
    store: str = "sqlite"


MUTATIONS = [
    Mutation(
        invariants.TRANSPARENT,
        "requests lose their spacing",
        "server/http/intake.py",
        "return headers, self.original",
        "return for_new_bytes(headers), self.original.replace(b'\": ', b'\":')",
    ),
    Mutation(
        invariants.TRANSPARENT,
        "replies get other line endings",
        "exchange/tap.py",
        "if self.amendment else chunk",
        "if self.amendment else events or chunk",
    ),
    Mutation(
        invariants.STABLE,
        "a checkpoint is overlooked now and then",
        "compaction/when/measure.py",
        "history = turn.history\n",
        "history = turn.history\n        found = found if len(history) % 7 else Found()\n",
    ),
    Mutation(
        invariants.VALID,
        "a result is kept without its call",
        "history/cuts.py",
        "for index in sorted(kept)}",
        "for index in sorted(kept) if self._items[index].kind is not Kind.CALL}",
    ),
    Mutation(
        invariants.LIVE,
        "a splice drops the leading context",
        "history/outline.py",
        "[self.body.run(0, self.outline.leading), replacement,",
        "[replacement,",
    ),
    Mutation(
        invariants.LIVE,
        "fingerprints ignore what a result says",
        "history/fingerprint.py",
        '_PART_NOISE | {"id",',
        '_PART_NOISE | {"output", "id",',
    ),
    Mutation(
        invariants.PERSISTED,
        "checkpoints stay in memory",
        "store/checkpoints.py",
        "return await self._put(scope, name, checkpoint)",
        "raise Unavailable",
        "valkey",
    ),
    Mutation(
        invariants.PERSISTED,
        "a summary that was cut off is used",
        "compaction/run/side_calls.py",
        'if reply.state != "completed":',
        "if False:",
    ),
    Mutation(
        invariants.FAIL_OPEN,
        "with no summary, there is no last resort",
        "compaction/run/compactor.py",
        "if not draft and (",
        "if not draft and (True or ",
    ),
    Mutation(
        invariants.PAID_ONCE,
        "a compaction ends with its client",
        "compaction/engine.py",
        "asyncio.shield(running.task)",
        "running.task",
    ),
    Mutation(
        invariants.PRIVATE,
        "all keys are one tenant",
        "exchange/caller.py",
        '_digest(identity, url, "key", authorization, *others)',
        '_digest(identity, url, "key")',
    ),
    Mutation(
        invariants.PRIVATE,
        "stored content is readable",
        "store/vault.py",
        "return self.keyring.cipher.seal(msgspec.msgpack.encode(value), name)",
        "return msgspec.msgpack.encode(value)",
    ),
]


def complaint_about(mutation):
    """The simulation's first line about the invariant, or nothing."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for name in ("proxy", "tests"):
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        (copy / TOOLS.name).symlink_to(TOOLS)
        source = (path := copy / "proxy" / mutation.path).read_text()
        if mutation.old not in source:
            sys.exit(
                f"proxy/{mutation.path} no longer holds {mutation.old!r}. Bring the mutation up to date."
            )
        path.write_text(source.replace(mutation.old, mutation.new, 1))
        command = [sys.executable, "-m", "tests.stress", "--store", mutation.store, "--requests", "4000"]
        command += ["--until", mutation.invariant]
        result = subprocess.run(
            command, cwd=copy, env=os.environ | {"PYTHONPATH": folder}, stdout=subprocess.PIPE, text=True
        )
    lines = result.stdout.splitlines() if result.returncode else []
    return next((line for line in lines if line.startswith(f"[{mutation.invariant}]")), "")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stress.mutations", description=__doc__)
    parser.add_argument("words", nargs="?", default="", help="only the mutations that mention these")
    words = parser.parse_args().words
    chosen, survivors = [m for m in MUTATIONS if words in f"{m.invariant}: {m.what}"], 0
    for mutation in chosen:
        complaint = complaint_about(mutation)
        survivors += not complaint
        print(f"{'caught' if complaint else 'MISSED'}: {mutation.what}\n    {complaint[:150]}", flush=True)
    print(f"{len(chosen) - survivors} of {len(chosen)} caught")
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main())
