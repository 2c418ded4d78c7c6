"""`compaction-proxy serve`: run until told to stop, and follow the configuration file."""

import asyncio
import dataclasses
import logging
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from yarl import URL

from proxy import faults
from proxy.cli.runtime import running
from proxy.config import DEFAULT_UPSTREAM, Config, ConfigError
from proxy.server.service import Service

log = logging.getLogger("proxy")

_WATCH_SECONDS = 1


async def serve(config: Config, load: Callable[[], Config]) -> None:
    loop, stop, hangup = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    def on_stop() -> None:
        if stop.is_set():  # Asked twice: wait for nothing more.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        stop.set()

    loop.add_signal_handler(signal.SIGINT, on_stop)
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGHUP, hangup.set)
    versions = _versions(config.files)
    async with running(config) as proxy:
        upstream = str(URL(config.upstreams[DEFAULT_UPSTREAM].url).with_query(None))
        if config.settings.log_format == "json":
            fields = {
                "event": "ready",
                "base_url": proxy.url,
                "admin_url": proxy.admin_url,
                "upstream": upstream,
            }
            log.info("ready", extra={"fields": fields})
        else:
            print(f"Base URL for your client: {proxy.url}  (forwarding to {upstream})")
            print(f"Conversations and metrics: {proxy.admin_url}")
            sys.stdout.flush()
        watcher = asyncio.create_task(_follow(proxy.service, load, hangup, versions))
        await stop.wait()
        watcher.cancel()
        log.info("stopping; %d requests are in flight", proxy.service.admission.requests)


async def _follow(
    service: Service, load: Callable[[], Config], hangup: asyncio.Event, seen: list[object]
) -> None:
    """Polls, because a ConfigMap changes by swapping a link, which file watchers miss."""
    before = seen
    while True:
        try:
            await asyncio.wait_for(hangup.wait(), _WATCH_SECONDS)
        except TimeoutError:
            now = _versions(service.config.files)
            # An editor empties a file before it writes it, so wait until it has stopped changing.
            is_settled, before = now == before, now
            if now == seen or not is_settled:
                continue
        hangup.clear()
        seen = _versions(service.config.files)
        await _reload(service, load)


async def _reload(service: Service, load: Callable[[], Config]) -> None:
    try:
        config = await asyncio.to_thread(load)
    except ConfigError as error:
        faults.survived("config", f"keeping the previous configuration: {error}")
        return service.books.metrics.add("config_reloads", ("rejected",))
    old, new = service.settings, config.settings
    if changed := [name for name in old.__struct_fields__ if getattr(old, name) != getattr(new, name)]:
        log.warning("these settings take effect at the next start: %s", ", ".join(changed))
    service.config = dataclasses.replace(config, settings=old)
    service.books.metrics.add("config_reloads", ("applied",))
    log.info("reloaded the configuration")


def _versions(files: tuple[Path, ...]) -> list[object]:
    versions: list[object] = []
    for file in files:
        try:
            status = file.stat()
            versions.append((status.st_ino, status.st_mtime_ns, status.st_size))
        except OSError:
            versions.append(None)
    return versions
