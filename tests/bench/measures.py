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
SETTLE_SECONDS = 0.8  # By then it has booked and stored what it put off.
ROUND = 100  # requests of one conversation, after which a new one begins


class Cpu:
    """Adds up each target's CPU seconds over several rounds."""

    def __init__(self):
        self.seconds = defaultdict(float)

    @contextlib.asynccontextmanager
    async def of(self, targets):
        """Work that a proxy puts off until after its reply counts for the request that caused it."""
        await asyncio.sleep(SETTLE_SECONDS)
        before = [target.cpu_seconds() for target in targets]
        yield
        await asyncio.sleep(SETTLE_SECONDS)
        for target, start in zip(targets, before, strict=True):
            self.seconds[target.name] += target.cpu_seconds() - start

    def each(self, count, unit=1e-3):
        return {name: seconds / unit / count for name, seconds in self.seconds.items()}


def _in_turn(targets, number):
    """So that none is always first."""
    turn = number % len(targets)
    return targets[turn:] + targets[:turn]


async def cpu_per_request(session, targets, size, rounds, store=False):
    """In ms. A conversation's first requests, which are cold, are measured elsewhere."""
    cpu, conversation, count = Cpu(), None, ROUND if size < MB else ROUND // 4
    for number in range(rounds):
        if not conversation or size < MB:
            conversation = Conversation(size - 15 * KB, store)
            # One for each replica behind the balancer.
            for body, target in itertools.product([conversation.next_body() for _ in range(3)], targets):
                await ask(session, target, body)
        bodies = [conversation.next_body() for _ in range(count)]
        async with cpu.of(targets):
            for target, body in itertools.product(_in_turn(targets, number), bodies):
                await ask(session, target, body)
    return cpu.each(rounds * count)


async def cpu_on_a_transcript(session, targets, bodies, rounds):
    """CPU a request in ms, over whole conversations, and how many checkpoints each target made in one."""
    cpu, actions, count = Cpu(), defaultdict(list), 0
    for number in range(rounds):
        async with cpu.of(targets):
            for target in _in_turn(targets, number):
                seen = actions[target.name]
                for body in bodies():
                    await ask(session, target, body, on_headers=seen.append)
        count = len(seen)
    made = {name: [each.get("x-compaction-action") for each in seen] for name, seen in actions.items()}
    return cpu.each(count), {name: each.count("compacted") / rounds for name, each in made.items()}


async def added_latency(session, direct, targets, size, requests):
    """In ms: the median of each request's time less that of the same request sent directly."""
    conversation, added = Conversation(size - 15 * KB), defaultdict(list)
    for number in range(requests + 5):
        body, order = conversation.next_body(), _in_turn([direct, *targets], number)
        seconds = {target.name: await ask(session, target, body) for target in order}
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
    """In microseconds, with 10 ms between a stream's events. Also names the targets that declared recall."""
    cpu, pace, heads = Cpu(), {"x-events": str(events), "x-pause": "0.01"}, defaultdict(list)
    for number in range(rounds):
        bodies = [Conversation(30 * KB).body() for _ in range(streams)]
        for target, body in itertools.product(targets, bodies):
            await ask(session, target, body, {"x-compaction": "now"})
        async with cpu.of(targets):
            for target in _in_turn(targets, number):
                keep = heads[target.name].append
                await asyncio.gather(*(ask(session, target, body, pace, keep) for body in bodies))
    declaring = [name for name, seen in heads.items() if {each["x-has-recall"] for each in seen} == {"True"}]
    return cpu.each(rounds * streams * events, 1e-6), declaring


async def cpu_per_frame(session, targets, rounds, streams=40, events=300):
    """The same over WebSockets."""
    cpu, headers = Cpu(), HEADERS | {"x-events": str(events), "x-pause": "0.01"}

    async def converse(target):
        async with session.ws_connect(f"{target.url}/responses", headers=headers) as socket:
            await Socket(socket, Conversation(30 * KB)).ask()

    for number in range(rounds):
        async with cpu.of(targets):
            for target in _in_turn(targets, number):
                await asyncio.gather(*(converse(target) for _ in range(streams)))
    return cpu.each(rounds * streams * events, 1e-6)


async def over_websockets(session, direct, targets, size, rounds):
    """CPU a request and added latency, both in ms."""
    cpu, seconds = Cpu(), defaultdict(list)
    for number in range(rounds):
        async with contextlib.AsyncExitStack() as stack:
            sockets = {}
            for target in _in_turn([direct, *targets], number):
                connecting = session.ws_connect(f"{target.url}/responses", headers=HEADERS)
                sockets[target.name] = Socket(
                    await stack.enter_async_context(connecting), Conversation(size - 15 * KB)
                )
                await sockets[target.name].ask()
            async with cpu.of(targets):
                for name, socket in sockets.items():
                    seconds[name] += [await socket.ask() for _ in range(ROUND)]
    added = {t.name: (median(seconds[t.name]) - median(seconds[direct.name])) * 1000 for t in targets}
    return cpu.each(rounds * ROUND), added


async def cold_seconds(session, targets, size, rounds):
    """The median time to the end of the reply, for a history that the target has never seen."""
    seconds = defaultdict(list)
    for number in range(rounds):
        body = Conversation(size).body()
        for target in _in_turn(targets, number):
            await asyncio.sleep(SETTLE_SECONDS)
            seconds[target.name].append(await ask(session, target, body))
    return {name: median(each) for name, each in seconds.items()}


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
