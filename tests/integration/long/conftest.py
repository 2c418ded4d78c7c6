"""Conversations with the stand-in that are too long for `make test`."""

from tests.compaction.conftest import provider, start  # noqa: F401
