"""The `towerfeed_service` fixture, which pytest finds wherever towerfeed is installed."""

from collections.abc import Iterator

import pytest

import towerfeed


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        "towerfeed_workers", "workers of the towerfeed_service fixture; 0 runs it in this process", default="2"
    )


@pytest.fixture(scope="session")
def towerfeed_service(request: pytest.FixtureRequest) -> Iterator[towerfeed.LocalService]:
    """One local towerfeed service, started on first use and shared by the whole run."""
    with towerfeed.local(workers=int(request.config.getini("towerfeed_workers"))) as service:
        yield service
