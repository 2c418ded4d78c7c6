"""The last release, which `.ci/install-programs` builds from this repository's history."""

from tests.integration.programs import TOOLS
from tests.support.process import ProxyProcess

RELEASE_COMMAND = TOOLS / "release/bin/compaction-proxy"


class ReleaseProcess(ProxyProcess):
    """Give it the same `tmp_path` or `store` as a `ProxyProcess` to make the two replicas."""

    command = RELEASE_COMMAND
