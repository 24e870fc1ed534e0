from typer.testing import CliRunner

from cluster.cli.client import Client
from cluster.cli.main import app


def test_every_member_of_a_group_is_listed(monkeypatch):
    stage = {"node": "desk", "memory": 1, "members": [{"node": "desk"}, {"node": "attic"}]}
    deployment = {"model": "m", "precision": "q4", "context": 8, "state": "ready", "active_requests": 0}
    status = {"deployments": [deployment | {"stages": [stage]}]}
    monkeypatch.setattr(Client, "status", lambda _: status)
    assert "desk, attic" in CliRunner().invoke(app, ["ps"], catch_exceptions=False).stdout
