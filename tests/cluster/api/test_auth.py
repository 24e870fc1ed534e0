import pytest

from cluster.api.auth import Auth
from cluster.protocol.errors import Forbidden, Unauthorized

LOCAL = {"Host": "localhost:7464"}


def verdict(remote, headers, always=False):
    try:
        Auth("secret", always).check(remote, headers)
    except (Unauthorized, Forbidden) as error:
        assert "ringlet key --api" in str(error)
        return error.status
    return 200


@pytest.mark.parametrize(
    ("remote", "headers", "status"),
    [
        ("127.0.0.1", LOCAL, 200),
        ("::ffff:127.0.0.1", {"Host": "127.0.0.1"}, 200),
        ("::1", {"Host": "[::1]:7464", "Authorization": "Bearer placeholder"}, 200),
        ("127.0.0.1", {**LOCAL, "Origin": "http://localhost:7464"}, 200),
        ("127.0.0.1", {**LOCAL, "Origin": "http://localhost:3000"}, 403),
        ("127.0.0.1", {**LOCAL, "Origin": "null"}, 403),
        ("127.0.0.1", {"Host": "localhost.example"}, 403),
        ("127.0.0.1", {"Host": "["}, 403),
        ("127.0.0.1", {"Host": "a.example", "x-api-key": "secret"}, 200),
        ("192.0.2.1", {**LOCAL, "X-Forwarded-For": "127.0.0.1"}, 401),
        ("192.0.2.1", {"Authorization": "Bearer é\udcff"}, 401),
        ("192.0.2.1", {"Authorization": "bearer secret"}, 200),
        ("", LOCAL, 401),
    ],
)
def test_callers(remote, headers, status):
    assert verdict(remote, headers) == status


def test_a_chosen_token_binds_loopback_too():
    assert verdict("127.0.0.1", LOCAL, always=True) == 401
    assert verdict("127.0.0.1", {"x-api-key": "secret"}, always=True) == 200
