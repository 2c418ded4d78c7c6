import pytest

from tests.standin import Provider
from tests.support.serving import local_proxy


@pytest.fixture
async def provider():
    async with Provider(window=8000) as provider:
        yield provider


@pytest.fixture
async def proxy(provider):
    async with local_proxy(provider.url, context_window=8000) as proxy:
        yield proxy
        assert await proxy.metric("faults_total", cause="request") == 0
        assert await proxy.metric("faults_total", cause="planning") == 0
