"""The last release, which `.ci/install-programs` builds from this repository's history."""

import asyncio

from tests.integration.programs import TOOLS
from tests.support.process import ProxyProcess, wait_until_ready

RELEASE_COMMAND = TOOLS / "release/bin/compaction-proxy"


class ReleaseProcess(ProxyProcess):
    """Give it the same `tmp_path` or `store` as a `ProxyProcess` to make the two replicas."""

    async def start(self):
        with self._log_path.open("ab") as log:
            self._process = await asyncio.create_subprocess_exec(
                RELEASE_COMMAND,
                "serve",
                *map(str, self.args),
                env=self.env,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            await wait_until_ready(f"{self.admin_url}/readyz", self._process, lambda: self.log)
        except BaseException:
            await self.stop(kill=True)
            raise
