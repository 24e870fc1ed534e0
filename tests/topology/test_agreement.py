"""Every node works out the next plans for itself, and each process orders a set of strings differently."""

import os
import subprocess
import sys
from pathlib import Path

PLANS = """
from tests.support.states import mixture, model, nodes, running, timed
from topology.failover import look_ahead
from topology.reconcile import decide

for equals in (nodes(*[900] * 6), nodes(*[300] * 3), nodes(9000, 9000, 500, 500)):
    for states in (equals, timed(equals), timed(equals, [30, 30, 60, 60, 10, 10][: len(equals)])):
        for wanted in (model(), mixture()):
            if plan := getattr(decide(states, wanted), "plan", None):
                print(plan, look_ahead(running(states, plan), plan))
"""


def test_plans_and_spare_layers_do_not_depend_on_the_hash_seed():
    def plans(seed):
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        return subprocess.check_output(
            [sys.executable, "-c", PLANS], cwd=Path(__file__).parents[2], env=environment
        )

    (only,) = set(map(plans, range(4)))
    assert only.count(b"Outlook") >= 12
