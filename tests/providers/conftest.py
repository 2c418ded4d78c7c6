from tests.compaction.conftest import provider, start  # noqa: F401
