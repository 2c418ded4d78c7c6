import argparse
import asyncio
import contextlib
import resource
import tempfile
from statistics import median

import aiohttp
import uvloop

from tests.bench import measures, peers, recall_search
from tests.bench.measures import KB, MB
from tests.bench.targets import Bench, is_installed
from tests.integration.release import RELEASE_COMMAND

BARE, OURS, RELEASE = "bare forwarder", "proxy", "last release"
PARTS = ("cpu", "latency", "throughput", "events", "websocket", "cold", "crowd", "start", "release", "recall")


def show(title, figures):
    print(f"\n{title}\n  " + "; ".join(f"{name} {value:,.2f}" for name, value in figures.items()), flush=True)


def judge(what, value, *, at_most=None, at_least=None, digits=2):
    met = value <= at_most if at_least is None else value >= at_least
    goal = f"at most {at_most:g}" if at_least is None else f"at least {at_least:g}"
    print(f"  {'met   ' if met else 'MISSED'} {what}: {value:,.{digits}f} ({goal})", flush=True)


async def compare(bench, session, parts, with_peers):
    direct = await bench.direct()
    pair = [await bench.forwarder(), await bench.proxy()]
    light = [*pair]
    for program, start in (("nginx", bench.nginx), ("valkey-server", bench.proxy_on_valkey)):
        if is_installed(program):
            light.append(await start())
        else:
            print(f"{program} is not installed, so it is left out. `make integration` installs it.")
    await asyncio.sleep(measures.WARM_UP_SECONDS)
    judge("idle RSS, MB", pair[1].rss() / MB, at_most=200)

    if "cpu" in parts:
        for title, size, store, most in (
            ("400 KB", 400 * KB, False, 1.5),
            ("400 KB with store:true, so recorded", 400 * KB, True, 1.5),
            ("4 MB, compacted", 4 * MB, False, 1),
        ):
            show(
                f"CPU ms a request at {title}",
                cpu := await measures.cpu_per_request(session, light, size, 20, store),
            )
            judge("proxy / bare", cpu[OURS] / cpu[BARE], at_most=most)
    if "events" in parts:
        show("CPU µs a relayed event", cpu := await measures.cpu_per_event(session, pair, 4))
        judge("proxy / bare", cpu[OURS] / cpu[BARE], at_most=1.3)
    if "websocket" in parts:
        cpu, added = await measures.over_websockets(
            session, direct, [t for t in light if t.name != "nginx"], 400 * KB, 10
        )
        show("WebSocket, deltas on 400 KB: CPU ms a request", cpu)
        show("WebSocket, deltas on 400 KB: added p50 ms", added)

    everyone = light + ([await peers.litellm(bench), await peers.headroom(bench)] if with_peers else [])
    if "latency" in parts:
        show(
            "Added p50 ms at 400 KB",
            added := await measures.added_latency(session, direct, everyone, 400 * KB, 200),
        )
        if with_peers:
            judge("LiteLLM / proxy", added["LiteLLM"] / added[OURS], at_least=20)
            judge("Headroom / proxy", added["Headroom"] / added[OURS], at_least=15)
    if "throughput" in parts:
        rates = await measures.throughput(session, [direct, *everyone], 400 * KB, 32, seconds=3, rounds=3)
        show("Requests a second, 32 clients, 400 KB", rates)
        if with_peers:
            judge("proxy / LiteLLM", rates[OURS] / rates["LiteLLM"], at_least=20)


async def against_release(bench, session, rounds):
    if not RELEASE_COMMAND.exists():
        return print(
            "\nThe last release is not installed, so it is left out. `make integration` installs it."
        )
    await bench.direct()
    pair = [await bench.proxy(), await bench.release()]
    await asyncio.sleep(measures.WARM_UP_SECONDS)
    for title, size in (("400 KB", 400 * KB), ("4 MB", 4 * MB)):
        cpu = await measures.cpu_per_request(session, pair, size, rounds)
        show(f"CPU ms a request at {title}, beside the last release", cpu)
        judge("CPU a request ÷ the release's", cpu[OURS] / cpu[RELEASE], at_most=1.05, digits=3)


async def recall(bench, session, rounds):
    await bench.direct()
    pair = [await bench.proxy(), await bench.proxy("without recall", recall="false")]
    await asyncio.sleep(measures.WARM_UP_SECONDS)
    for title, size in (("400 KB", 400 * KB), ("4 MB", 4 * MB)):
        show(
            f"CPU ms a request at {title}", cpu := await measures.cpu_per_request(session, pair, size, rounds)
        )
        judge("with recall on ÷ off", cpu[OURS] / cpu["without recall"], at_most=1.05, digits=3)
    searches = recall_search.measure()
    for size, figures in searches.items():
        show(f"The first search of {size} MB", figures)
    judge("the slowest query at 4 MB, ms", searches[4]["slowest_ms"], at_most=100)
    for name in ("slowest_ms", "peak_mb"):
        judge(f"{name}, 40 MB / 4 MB", searches[40][name] / searches[4][name], at_most=12)


async def alone(bench, session, parts):
    """Each of these gets a new proxy, so that peak memory is its own."""
    await bench.direct()
    if "cold" in parts:
        tries, runs = {4: [], 40: []}, {}
        for size in [*tries] * 3:
            tries[size].append(await measures.cold_history(session, await bench.proxy(), size * MB))
        for size, each in tries.items():
            runs[size] = {name: median(figures[name] for figures in each) for name in each[0]}
            show(f"A cold history of {size} MB, median of three", runs[size])
        judge("small requests' added p99, ms", runs[40]["p99 added"], at_most=50)
        judge("time, 40 MB / 4 MB", runs[40]["seconds"] / runs[4]["seconds"], at_most=12)
        judge("peak memory / body", runs[40]["memory"], at_most=4)
    if "crowd" in parts:
        alive, streaming = await measures.crowd(session, await bench.proxy(), 10_000, 1000, 100 * KB)
        print("\nPeak RSS, MB, with no errors")
        judge("10,000 live conversations of 40 KB", alive, at_most=500)
        judge("and 1,000 open streams of 100 KB", streaming, at_most=500)
    if "start" in parts:
        starts = []
        for _ in range(5):
            starts.append((await bench.proxy()).ready_seconds)
            await asyncio.sleep(2)
        print("\nStart to ready")
        judge("median seconds", median(starts), at_most=1.5)


async def main(options):
    parts = options.only or PARTS
    connector, patience = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(connector=connector, timeout=patience) as session:
        with tempfile.TemporaryDirectory() as folder:
            if set(parts) & set(PARTS[:5]):
                with contextlib.ExitStack() as stack:
                    await compare(Bench(stack, folder), session, parts, options.peers)
            for part, measure in (("release", against_release), ("recall", recall)):
                if part in parts:
                    with contextlib.ExitStack() as stack:
                        await measure(Bench(stack, folder), session, options.release_rounds)
            with contextlib.ExitStack() as stack:
                await alone(Bench(stack, folder), session, parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="make bench ARGS=")
    parser.add_argument(
        "--peers", action="store_true", help="install LiteLLM and Headroom, and compare with them"
    )
    parser.add_argument("--only", nargs="+", choices=PARTS)
    parser.add_argument(
        "--release-rounds", type=int, default=40, metavar="N", help="turns each, for release and recall"
    )
    options = parser.parse_args()
    if options.peers:
        peers.install()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
    uvloop.run(main(options))
