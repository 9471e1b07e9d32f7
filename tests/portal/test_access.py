"""Authentication, isolation between owners, and request limits."""

import re
import subprocess
import sys

import httpx2
import pytest
from fixtures.evidence import list_secrets
from fixtures.portals import TIMEOUT_SECONDS

from scanner.portal import api, pages
from watermarking.keys.key import Key

ROUTES = [
    (method, route.path)
    for module in (api, pages)
    for route in module.router.routes
    for method in route.methods
]
PUBLIC_PATHS = ("/sign-in", "/portal.css")


@pytest.fixture
def portal(hub, start_portal):
    return start_portal()


@pytest.fixture
def owner(portal, tagged, hub, cli):
    """A user with a key, and a match whose id is 1."""
    owner = portal.create_user("First Owner")
    assert owner.register(tagged.key, work={"title": "Private Title"}).status_code == 201
    hub.publish("thief/copy", tagged.marked)
    cli("scan")
    return owner


def format_path(route, key_id, match_id=1):
    route = route.replace("{name:path}", "suspect/adapter_config.json")
    return route.format(key_id=key_id, match_id=match_id)


def send_request(user, method, path):
    if path.startswith("/api/"):
        body = {"status": "dismissed"} if re.search(r"matches/\d+$", path) else {}
        return user.api.request(method, path.removeprefix("/api/v1"), json=body)
    if method == "GET":
        return user.pages.get(path)
    return user.submit(path, confirm="on", status="dismissed")


def test_every_route_requires_session_or_token(portal):
    session = portal.create_user("An Owner").pages.cookies["loraguard"]
    with httpx2.Client(base_url=portal.url, verify=False) as client:
        for method, route in ROUTES:
            path = format_path(route, "0" * 32)
            if path.startswith("/api/"):
                headers = {"Cookie": f"loraguard={session}"}
                assert client.request(method, path, headers=headers).status_code == 401, path
            elif path not in PUBLIC_PATHS:
                assert client.request(method, path).headers["location"] == "/sign-in", path


def test_no_route_reads_or_modifies_data_of_other_owner(portal, owner, tagged):
    other_owner = portal.create_user("Second Owner")
    initial_match = owner.api.get("matches/1").json()
    for method, route in ROUTES:
        if "{" in route:
            existing = send_request(other_owner, method, format_path(route, tagged.key.id))
            missing = send_request(other_owner, method, format_path(route, "0" * 32, 999))
            assert (existing.status_code, existing.text) == (404, missing.text), route
        elif method == "GET":
            text = send_request(other_owner, method, route).text
            assert not re.search(f"First Owner|Private Title|thief|{tagged.key.id[:8]}", text)
    response = other_owner.register(tagged.key)
    assert response.status_code == 400 and "First" not in response.text
    assert owner.api.get("matches/1").json() == initial_match


def test_get_routes_disclose_no_packet_and_no_secret(owner, tagged, home):
    secrets = (*list_secrets(tagged.key), owner.token)
    for method, route in ROUTES:
        if method == "GET":
            response = send_request(owner, method, format_path(route, tagged.key.id))
            assert response.status_code == 200, route
            assert not [secret for secret in secrets if secret in response.text]
            assert "default-src 'none'" in response.headers["content-security-policy"]
    assert owner.api.get(f"keys/{tagged.key.id}").json()["releases"][0]["unopened"] == 4
    database = b"".join(path.read_bytes() for path in home.glob("registry.sqlite*"))
    assert owner.token.encode() not in database
    assert owner.pages.cookies["loraguard"].encode() not in database
    assert owner.pages.get("/matches/1/files/suspect/..%2F..%2Fvault.key").status_code == 404


def test_every_form_requires_csrf_token_of_its_session(portal, owner, tagged):
    invalid_credentials = [
        ("", "same-origin"),
        (portal.create_user("Second Owner").get_csrf_token(), "same-origin"),
        (owner.get_csrf_token(), "same-site"),
    ]
    for method, route in ROUTES:
        if method == "POST" and not route.startswith("/api/"):
            for csrf_token, fetch_site in invalid_credentials:
                response = owner.pages.post(
                    format_path(route, tagged.key.id),
                    data={"csrf": csrf_token, "confirm": "on"},
                    files={"key": b"{}"} if route == "/keys" else None,
                    headers={"Sec-Fetch-Site": fetch_site},
                )
                assert response.status_code == 403, route


def test_sign_out_and_revocation_end_session(portal, cli):
    signed_out_user = portal.create_user("An Owner")
    revoked_user = portal.create_user("An Owner")
    cookie = f"loraguard={signed_out_user.pages.cookies['loraguard']}"
    signed_out_user.submit("/sign-out")
    assert signed_out_user.pages.get("/", headers={"Cookie": cookie}).status_code == 303
    assert cli("token", "revoke", 2)[0] == 0
    assert cli("token", "revoke", 3)[0] == 2
    assert [line.split()[1] for line in cli("token", "list")[1]] == ["valid", "revoked"]
    assert revoked_user.pages.get("/").status_code == 303
    assert revoked_user.api.get("keys").status_code == 401


def test_failed_sign_ins_are_rate_limited_and_unknown_host_is_rejected(portal):
    user = portal.create_user("An Owner")
    assert [user.sign_in("lg_invalid").status_code for _ in range(11)] == [401] * 10 + [429]
    assert user.api.get("keys").status_code == 429
    assert user.pages.get("/").status_code == 200, "an existing session must stay valid"
    assert user.pages.get("/", headers={"Host": "rebound.test"}).status_code == 400


def test_uploads_are_limited_in_size_count_and_rate(tagged, start_portal, monkeypatch):
    monkeypatch.setenv("LORAGUARD_KEY_QUOTA", "1")
    monkeypatch.setenv("LORAGUARD_UPLOAD_MIB", "1")
    owner = start_portal().create_user("An Owner")
    assert owner.api.post("keys", content=iter([bytes(2**20 + 1)])).status_code == 413
    assert owner.submit("/keys", files={"key": bytes(2**20)}).status_code == 413
    assert owner.submit("/sign-in", token="x" * 2**17).status_code == 413
    corrupt_key = tagged.key.model_copy(update={"secret": tagged.key.secret[::-1]})
    for response in (
        owner.register(corrupt_key),
        owner.submit("/keys", files={"key": corrupt_key.model_dump_json()}),
    ):
        assert response.status_code == 400 and "commitment" in response.text
        assert corrupt_key.secret not in response.text
    second_key = Key.generate().with_release(None, tag=tagged.key.releases[0].tag)
    assert [owner.register(tagged.key).status_code for _ in range(2)] == [201, 201]
    assert "limit of 1 keys" in owner.register(second_key).text
    assert owner.api.delete(f"keys/{tagged.key.id}").status_code == 204
    assert owner.register(second_key).status_code == 201
    assert [owner.api.post("keys").status_code for _ in range(30)][-1] == 429


def test_serve_requires_https_url_for_non_loopback_host(cli, monkeypatch):
    monkeypatch.setattr("scanner.http_server.create_listener", lambda *_: pytest.fail("listening"))
    exit_code, _, (line,) = cli("serve", "--host", "192.0.2.1")
    assert exit_code == 2 and "HTTPS proxy" in line
    monkeypatch.setenv("LORAGUARD_PORTAL_URL", "http://portal.test")
    exit_code, _, (line,) = cli("serve")
    assert exit_code == 2 and "needs https" in line


def test_portal_and_notifications_do_not_import_torch(owner, tagged):
    script = f"""
import sys, httpx2
from scanner.cli.main import create_app as create_cli
from scanner.http_server import serve_in_thread
from scanner.notifications.delivery import process_notifications
from scanner.portal.app import create_app
from scanner.portal.state import Portal
from scanner.settings import load_settings

register = ["register", {str(tagged.key_path)!r}, "--owner", "First Owner"]
for command in (["status"], ["matches"], register):
    create_cli(command)(command, standalone_mode=False)
process_notifications(load_settings())
with serve_in_thread(create_app(Portal(load_settings()))) as url:
    with httpx2.Client(base_url=url, cookies={dict(owner.pages.cookies)}) as client:
        for path in ("/", "/keys/{tagged.key.id}", "/matches/1", "/matches/1/export"):
            client.get(path).raise_for_status()
sys.exit("torch" in sys.modules)
"""
    command = [sys.executable, "-c", script]
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, process.stderr
