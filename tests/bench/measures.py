"""The measures. Where targets are compared, they take turns within one run."""

import asyncio
import contextlib
import itertools
import time
from collections import defaultdict
from statistics import median, quantiles

from tests.bench.load import HEADERS, Conversation, Socket, ask

KB, MB = 1000, 1000_000
WARM_UP_SECONDS = 3  # The proxy loads its tokenizer and prices after it is ready.
ROUND = 100  # requests of one conversation, after which a new one begins


class Cpu:
    """Adds up each target's CPU seconds over several turns."""

    def __init__(self):
        self.seconds = defaultdict(float)

    @contextlib.contextmanager
    def of(self, *targets):
        before = [target.cpu_seconds() for target in targets]
        yield
        for target, start in zip(targets, before, strict=True):
            self.seconds[target.name] += target.cpu_seconds() - start


async def cpu_per_request(session, targets, size, rounds, store=False):
    """In ms. A conversation's first request, which is cold, is measured elsewhere."""
    cpu, conversation = Cpu(), None
    for number in range(rounds):
        if not conversation or size < MB:
            conversation = Conversation(size - 15 * KB, store)
        first, *bodies = [conversation.next_body() for _ in range(ROUND + 1 if size < MB else 21)]
        turn = number % len(targets)  # so that none is always first
        for target in targets[turn:] + targets[:turn]:
            await ask(session, target, first)
            with cpu.of(target):
                for body in bodies:
                    await ask(session, target, body)
    return {name: seconds * 1000 / rounds / len(bodies) for name, seconds in cpu.seconds.items()}


async def added_latency(session, direct, targets, size, requests):
    """In ms: the median of each request's time less that of the same request sent directly."""
    conversation, added = Conversation(size - 15 * KB), defaultdict(list)
    for number in range(requests + 5):
        body, order = conversation.next_body(), [direct, *targets]
        turn = number % len(order)
        seconds = {target.name: await ask(session, target, body) for target in order[turn:] + order[:turn]}
        for target in targets if number >= 5 else ():
            added[target.name].append(seconds[target.name] - seconds[direct.name])
    return {name: median(differences) * 1000 for name, differences in added.items()}


async def throughput(session, targets, size, clients, seconds, rounds):
    done, spent = defaultdict(int), defaultdict(float)

    async def client(target, conversation, deadline):
        while time.perf_counter() < deadline:
            await ask(session, target, conversation.next_body())
            done[target.name] += 1

    for _, target in itertools.product(range(rounds), targets):
        conversations = [Conversation(size - 15 * KB) for _ in range(clients)]
        await asyncio.gather(*(ask(session, target, each.body()) for each in conversations))
        began = time.perf_counter()
        await asyncio.gather(*(client(target, each, began + seconds) for each in conversations))
        spent[target.name] += time.perf_counter() - began
    return {name: done[name] / spent[name] for name in done}


async def cpu_per_event(session, targets, rounds, streams=40, events=300):
    """In microseconds, with 10 ms between a stream's events."""
    cpu, pace = Cpu(), {"x-events": str(events), "x-pause": "0.01"}
    for _, target in itertools.product(range(rounds), targets):
        bodies = [Conversation(0).body() for _ in range(streams)]
        with cpu.of(target):
            await asyncio.gather(*(ask(session, target, body, pace) for body in bodies))
    return {name: seconds * 1e6 / (rounds * streams * events) for name, seconds in cpu.seconds.items()}


async def over_websockets(session, direct, targets, size, rounds):
    """CPU a request and added latency, both in ms."""
    cpu, seconds = Cpu(), defaultdict(list)
    for _, target in itertools.product(range(rounds), [direct, *targets]):
        async with session.ws_connect(f"{target.url}/responses", headers=HEADERS) as connection:
            socket = Socket(connection, Conversation(size - 15 * KB))
            await socket.ask()
            with cpu.of(target):
                seconds[target.name] += [await socket.ask() for _ in range(ROUND)]
    added = {t.name: (median(seconds[t.name]) - median(seconds[direct.name])) * 1000 for t in targets}
    return {t.name: cpu.seconds[t.name] * 1000 / rounds / ROUND for t in targets}, added


async def cold_history(session, proxy, size):
    """One unseen history, through to its compacted reply: seconds, peak memory, and small requests' p99."""
    body, small = Conversation(size).body(), Conversation(4 * KB)

    async def probe(until):
        waits, peak = [], 0
        while not until():
            waits.append(await ask(session, proxy, small.body()))
            peak = max(peak, proxy.rss())
            await asyncio.sleep(0.005)
        return quantiles(waits, n=100, method="inclusive")[98] * 1000, max(waits) * 1000, peak

    await asyncio.sleep(WARM_UP_SECONDS)
    quiet_until = time.perf_counter() + 2
    quiet, _, before = await probe(lambda: time.perf_counter() > quiet_until)
    headers = {"Content-Length": str(len(body))}
    cold = asyncio.create_task(ask(session, proxy, _in_slices(body), headers))
    busy, worst, peak = await probe(cold.done)
    grown = (max(peak, _peak_rss(proxy)) - before) / len(body)
    return {"seconds": await cold, "memory": grown, "p99 added": busy - quiet, "worst": worst}


async def _in_slices(body):
    """Or the sending itself would delay the small requests, which share this process."""
    for start in range(0, len(body), 256 * KB):
        yield body[start : start + 256 * KB]
        await asyncio.sleep(0)


def _peak_rss(target):
    with open(f"/proc/{target.process.pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


async def crowd(session, proxy, conversations, streams, stream_size):
    """Peak RSS in MB, with many live conversations and then many open streams. An error raises."""

    async def client(count):
        for _ in range(count):
            conversation = Conversation(40 * KB)
            for _ in range(2):
                await ask(session, proxy, conversation.next_body())

    await asyncio.gather(*(client(conversations // 20) for _ in range(20)))
    alive = _peak_rss(proxy) / MB
    slow = {"x-events": "20", "x-pause": "1"}
    waits = []
    for _ in range(streams):
        waits.append(asyncio.create_task(ask(session, proxy, Conversation(stream_size).body(), slow)))
        await asyncio.sleep(0.003)
    assert not any(wait.done() for wait in waits), "the streams were not all open at once"
    await asyncio.gather(*waits)
    return alive, _peak_rss(proxy) / MB
