"""A hub that limits, fails or trickles, and loads that are cancelled."""

import asyncio
import email.utils
import time

import pytest

from cluster.models import hub_client, retries
from cluster.models.repository import ModelRepository
from engines.errors import ModelError
from tests.support.hub import REPO
from tests.support.parts import assert_right, weights
from tests.support.records import describe
from tests.support.waiting import until
from topology.settling import settle


def limit(seconds, remaining=0):
    return {"RateLimit": f'"resolvers";r={remaining};t={seconds}'}


@pytest.fixture(autouse=True)
def no_rounding(monkeypatch):
    monkeypatch.setattr(retries, "ROUNDING_SECONDS", 0)


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, limit(55), 55),
        (429, limit(55, remaining=3), 55),
        (302, limit(55), 55),
        (206, limit(55, remaining=1), None),
        (429, {"Retry-After": " 120"}, 120),
        (503, {"Retry-After": "120", **limit(55, remaining=9)}, 120),
        (429, {"Retry-After": "20", **limit(55)}, 55),
        (429, {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        (429, {"Retry-After": "-1", "RateLimit": "soon"}, None),
        (429, {"Retry-After": "\u00b2"}, None),
        (429, {}, None),
    ],
)
def test_the_wait_is_what_the_headers_say(status, headers, seconds):
    at = retries.next_request_at(status, headers)
    assert at == (0 if seconds is None else pytest.approx(time.monotonic() + seconds, abs=5))


def test_retry_after_may_be_a_date():
    date = email.utils.formatdate(time.time() + 100, usegmt=True)
    assert retries.next_request_at(429, {"Retry-After": date}) == pytest.approx(time.monotonic() + 100, abs=5)


@pytest.mark.parametrize("headers", [limit(1), {"Retry-After": 1}])
def test_a_download_waits_as_long_as_it_is_told(hub, tiny, tmp_path, headers):
    source = weights(tmp_path, REPO)
    times = []

    def refuse_the_first(name, start):
        times.append(time.monotonic())
        return (429, headers) if len(times) == 1 else None

    hub.fault = refuse_the_first
    assert_right(source.read("layer-1"), tiny)
    assert len(times) == 2 and times[1] - times[0] >= 1


def test_no_request_follows_the_last_that_the_limit_allows(hub, tmp_path):
    source = weights(tmp_path, REPO)
    times = []
    hub.fault = lambda name, start: times.append(time.monotonic())
    hub.headers = limit(1)
    source.fetch("layer-1")
    source.fetch("layer-2")
    assert len(times) == 2 and times[1] - times[0] >= 1


@pytest.mark.parametrize(("seconds", "requests"), [(86400, 1), (0, 5)])
def test_a_limit_that_does_not_end_is_an_error(hub, tmp_path, seconds, requests):
    source = weights(tmp_path, REPO)
    hub.requests = 0
    hub.fault = lambda name, start: (429, limit(seconds))
    with pytest.raises(ModelError, match=f"rate limit.*wait of {seconds} s.*HF_TOKEN"):
        source.fetch("layer-1")
    assert hub.requests == requests


def test_a_look_up_is_tried_again(hub, tmp_path):
    faults = iter([503, (429, {"RateLimit": '"api";r=0;t=1'}), 429])
    hub.lookup_fault = lambda: next(faults, None)
    assert describe(ModelRepository(tmp_path), REPO).layers == 4
    hub.lookup_fault = lambda: 503
    with pytest.raises(ModelError, match="HTTP 503"):
        describe(ModelRepository(tmp_path), REPO)


def test_a_known_model_does_not_wait_for_a_look_up(hub, tmp_path):
    known = describe(ModelRepository(tmp_path), REPO)
    hub.requests = 0
    hub.lookup_fault = lambda: (429, limit(300))
    assert describe(ModelRepository(tmp_path), REPO, known={REPO: known}) == known
    assert hub.requests == 1


def test_a_trickle_is_given_up_and_tried_again(hub, tiny, tmp_path, monkeypatch):
    source = weights(tmp_path, REPO)
    monkeypatch.setattr(hub_client, "TRICKLE_SECONDS", 0.3)
    monkeypatch.setattr(hub_client.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)
    hub.fault = lambda name, start: "trickle"
    with pytest.raises(ModelError, match=r"model\.safetensors is too slow"):
        source.fetch("layer-1")
    faults = iter(["trickle"])
    hub.fault = lambda name, start: next(faults, None)
    assert_right(source.read("layer-1"), tiny)
    hub.lookup_fault = lambda: "trickle"
    with pytest.raises(ModelError, match=r"took over .* to answer"):
        describe(ModelRepository(tmp_path), REPO)


def test_a_slow_download_that_keeps_up_the_least_pace_goes_on(hub, tiny, tmp_path, monkeypatch):
    repository = ModelRepository(tmp_path)
    files = repository.files(describe(repository, REPO))
    monkeypatch.setattr(hub_client, "TRICKLE_SECONDS", 1)
    monkeypatch.setattr(hub_client, "TRICKLE_BYTES", 128)
    monkeypatch.setattr(hub_client.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)
    hub.fault = lambda name, start: "slow"
    assert files.read("model.safetensors", 0, 6400) == (tiny / "model.safetensors").read_bytes()[:6400]


async def cancel_once(repository, condition):
    """Starts to fetch three layers, and cancels that once the condition holds."""
    model = settle([], describe(repository, f"{REPO}:q4"))
    fetching = asyncio.create_task(repository.fetch(model, ["layer-1", "layer-2", "layer-3"], print))
    await until(condition)
    fetching.cancel()
    return repository.weights(model)


async def test_a_cancelled_load_hangs_up_and_keeps_nothing(hub, tiny, tmp_path):
    hub.fault = lambda name, start: "slow" if start > 8 else None
    source = await cancel_once(ModelRepository(tmp_path), lambda: len(hub.dripping) == 2)
    requests = hub.requests
    await until(lambda: not hub.dripping and not list(source.store.folder.glob("*")))
    assert hub.requests == requests
    hub.fault = lambda name, start: None
    assert_right(source.read("layer-1"), tiny)


async def test_a_wait_shows_in_status_and_ends_with_its_load(hub, tmp_path):
    hub.fault = lambda name, start: (429, limit(300)) if start > 8 else None
    repository = ModelRepository(tmp_path)
    source = await cancel_once(
        repository, lambda: "rate limit, and its downloads go on in" in "".join(repository.warnings())
    )
    await until(lambda: not list(source.store.folder.glob("*")))
    assert repository.warnings() == []
