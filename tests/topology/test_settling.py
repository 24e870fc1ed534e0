import random
from dataclasses import replace

import pytest

from tests.support.states import MIB, model, nodes, offered, speed, timed
from topology.placement import fits, offers, place
from topology.settling import PRECISIONS, explain, settle
from topology.state import Device, LoadOptions


def unsettled(**ask):
    return model(precision="", context=0, page=128 << 10, ask=LoadOptions(**ask))


def gpu(budget):
    return (Device("cuda:0", budget * MIB, backend="torch"), Device("cpu", 60_000 * MIB, spare=True))


@pytest.mark.parametrize(
    ("cluster", "precision"), [(60_000, "q8"), (gpu(8000), "bf16"), (gpu(4000), "q8"), (1900, "q8")]
)
def test_the_precision_is_the_checkpoints_only_on_gpus_and_never_q4_unasked(cluster, precision):
    assert settle(offered(cluster), unsettled()).precision == precision


@pytest.mark.parametrize(
    ("budget", "context"), [(60_000, 32768), (1061 + 3072, 8192), (1900, 4096), (10, 4096)]
)
def test_the_context_falls_until_kv_takes_half_of_what_is_left(budget, context):
    assert settle(offered(budget), unsettled(precision="q4")).context == context


def test_what_was_asked_or_settled_is_kept():
    settled = settle(offered(60_000), unsettled(precision="f32", context=100))
    assert (settled.precision, settled.context) == ("f32", 100)
    assert settle(offered(10), settled) == settled


def test_a_model_that_does_not_fit_says_what_would():
    cluster = offered(2500)
    wanted = settle(cluster, unsettled())
    text = explain(cluster, wanted, place(cluster, wanted))
    assert f"({2889 * MIB} bytes)" in text and f"({2500 * MIB} bytes)" in text
    assert "would fit as :q4 or with --context 1024" in text


def test_a_smaller_precision_never_gets_a_smaller_context():
    rng = random.Random(0)
    compared = 0
    for _ in range(300):
        budgets = [rng.choice([1500, 2500, 4000, 9000, 30_000]) for _ in range(rng.randint(1, 3))]
        states = nodes(*budgets)
        if rng.random() < 0.5:
            gpu = Device("cuda:0", rng.choice([2000, 3500, 6000]) * MIB, backend="torch", speed=speed(300))
            states[0] = replace(states[0], devices=(gpu, replace(states[0].devices[0], spare=True)))
        speeds = [rng.choice([10, 30, 90]) for _ in budgets]
        delay = rng.choice([0.0005, 0.04])
        devices = offers(timed(states, speeds, lambda one, other, delay=delay: delay))
        record = model(precision="", context=0, page=64 << 10)
        settled = [settle(devices, replace(record, ask=LoadOptions(name))) for name in PRECISIONS]
        contexts = [each.context for each in settled if fits(devices, each)]
        assert contexts == sorted(contexts), (budgets, speeds, delay)
        default = settle(devices, record)
        assert default.context == settled[PRECISIONS.index(default.precision)].context
        compared += len(set(contexts)) > 1
    assert compared > 50


def test_q4_never_leaves_its_gpu_for_the_sake_of_the_defaults_context():
    devices = offered(gpu(2000))
    default = settle(devices, replace(unsettled(), costs=model(page=32 << 10).costs))
    small = settle(devices, replace(unsettled(precision="q4"), costs=default.costs))
    assert [stage.device for stage in place(devices, default).stages] == ["cuda:0", "cpu"]
    assert [stage.device for stage in place(devices, small).stages] == ["cuda:0"]
    assert small.context == default.context == 14_848
