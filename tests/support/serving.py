"""A real proxy on real loopback ports, inside the test's own process because that starts faster."""

import contextlib
import tempfile
from pathlib import Path

from proxy.cli.runtime import running
from proxy.config import load_config
from tests.support.process import Scraped


class LocalProxy(Scraped):
    def __init__(self, proxy):
        self.url, self.admin_url = proxy.url, proxy.admin_url


@contextlib.asynccontextmanager
async def local_proxy(upstream_url, folder=None, config="", **settings):
    """`config` is TOML; `settings` override it. Give the same `folder` again to restart on the same store."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "proxy.toml"
        path.write_text(config)
        flags = {
            "upstream": upstream_url,
            "port": 0,
            "admin_port": 0,
            "grace_seconds": 1,
            "retry_seconds": 0.01,
        }
        flags["store"] = str(Path(folder or scratch) / "store.db")
        async with running(load_config(path, flags | settings, {})) as proxy:
            yield LocalProxy(proxy)
