"""Run the stand-in as a process. `GET /stats` gives its counters and rejections."""

import argparse
import asyncio
import contextlib

from tests.standin import OVERFLOW_SHAPES, Provider


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.standin", description=__doc__)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--window", type=int, default=8000)
    parser.add_argument("--list-window", choices=["n_ctx", "max_model_len", "context_length"])
    parser.add_argument("--overflow", choices=OVERFLOW_SHAPES, default="openai")
    parser.add_argument("--compress", choices=["gzip", "zstd"])
    parser.add_argument("--event-delay", type=float, default=0)
    parser.add_argument("--side-delay", type=float, default=0)
    for name in ("trigger", "compact", "context-management", "websocket", "stream-only", "keep-calls"):
        parser.add_argument(f"--{name}", action=argparse.BooleanOptionalAction, default=False)
    for name in ("usage", "input-items", "input-tokens", "check-ciphertext"):
        parser.add_argument(f"--{name}", action=argparse.BooleanOptionalAction, default=True)
    return vars(parser.parse_args())


async def serve(options):
    async with Provider(**options) as provider:
        print(provider.url, flush=True)
        await asyncio.Event().wait()


with contextlib.suppress(KeyboardInterrupt):
    asyncio.run(serve(parse_options()))
