import pytest

from cluster.api.auth import Auth
from cluster.config.options import settings_from
from cluster.protocol.errors import Forbidden, Unauthorized

LOCAL = {"Host": "localhost:7464"}


def verdict(remote, headers, always=False):
    try:
        Auth(("secret",), always).check(remote, headers)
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


def role(auth, remote, headers):
    try:
        return "admin" if auth.check(remote, headers).admin else "guest"
    except (Unauthorized, Forbidden) as error:
        return error.status


@pytest.mark.parametrize("always", [False, True])
@pytest.mark.parametrize("remote", ["127.0.0.1", "192.0.2.1"])
def test_a_named_token_has_its_own_role_from_anywhere_until_it_is_revoked(remote, always):
    auth = Auth(("one", "two"), always)
    guest = {"x-api-key": auth.tokens.add("guest", admin=False), "Authorization": "Bearer placeholder"}
    admin = {"Authorization": f"Bearer {auth.tokens.add('admin', admin=True)}"}
    callers = (guest, admin, {"x-api-key": "one"}, {"x-api-key": "two"})
    assert [role(auth, remote, headers) for headers in callers] == ["guest", "admin", "admin", "admin"]
    auth.tokens.revoke("guest")
    assert [role(auth, remote, headers) for headers in callers] == [401, "admin", "admin", "admin"]


def test_the_first_named_token_locks_nobody_out():
    auth = Auth(("secret",), False)
    auth.tokens.add("guest", admin=False)
    assert role(auth, "127.0.0.1", LOCAL) == "admin"
    assert role(auth, "127.0.0.1", {"x-api-key": "placeholder"}) == "admin"
    assert role(auth, "192.0.2.1", {"x-api-key": "secret"}) == "admin"


@pytest.mark.parametrize(
    ("remote", "headers", "expected"),
    [
        ("192.0.2.9", {"Host": "192.0.2.1:7464"}, "guest"),
        ("::ffff:192.0.2.9", {"Host": "Desk.Local.:7464", "x-api-key": "placeholder"}, "guest"),
        ("2001:db8::9", {"Host": "[2001:db8::1]:7464"}, "guest"),
        ("192.0.2.9", {"Host": "desk.local", "Origin": "http://desk.local"}, "guest"),
        ("192.0.2.9", {"Host": "desk.local", "x-api-key": "secret"}, "admin"),
        ("192.0.2.9", {"Host": "rebound.example"}, 403),
        ("192.0.2.9", {"Host": "192.0.2.1", "Origin": "https://other.example"}, 403),
        ("192.0.2.9", {"Host": "192.0.2.1", "x-api-key": "rlt-" + "0" * 48}, 401),
        ("198.51.100.9", {"Host": "desk.local"}, 401),
        ("127.0.0.1", {"Host": "desk.local"}, "admin"),
        ("127.0.0.1", {"Host": "192.0.2.1"}, 403),
        ("127.0.0.1", {**LOCAL, "Origin": "vscode-webview://1a2b3c"}, "admin"),
        ("127.0.0.1", {**LOCAL, "Origin": "app://obsidian.md"}, "admin"),
        ("127.0.0.1", {**LOCAL, "Origin": "webapp://obsidian.md"}, 403),
    ],
)
def test_allowed_networks_hosts_and_schemes(remote, headers, expected):
    settings = settings_from({"allow_network": ["192.0.2.1/24", "2001:db8::/32"], "allow_host": "DESK.local"})
    origins = ("vscode-webview://*", "app://*")
    auth = Auth(("secret",), False, origins, networks=settings.allowed_networks, hosts=settings.allowed_hosts)
    assert role(auth, remote, headers) == expected
