"""The portal's API and pages, on the results of real scans."""

import json
from unittest.mock import patch

import pytest
from fastapi.responses import PlainTextResponse
from fixtures.evidence import make_weak_copy
from fixtures.tags import make_realistic_adapter

from registry.database import PAGE_SIZE
from watermarking.dialects.peft.writer import write_peft


def test_remote_registration_sends_only_listed_data(demo, start_portal, cli, monkeypatch, tmp_path):
    portal = start_portal()
    owner = portal.create_user("An Owner")
    monkeypatch.setenv("LORAGUARD_HOME", str(tmp_path / "client-home"))
    arguments = ["register", demo.key_path, "--server", portal.url, "--title", "Odes"]
    assert "LORAGUARD_TOKEN" in cli(*arguments)[2][0]
    monkeypatch.setenv("LORAGUARD_TOKEN", owner.token)
    assert "belongs to An Owner" in cli(*arguments, "--owner", "Another")[2][0]
    with patch("scanner.portal.registration.send_request") as send_request:
        _, _, (line,) = cli("register", demo.key_path, "--server", "http://a.test")
    assert "needs https" in line and not send_request.called

    exit_code, stdout, _ = cli(*arguments, "--triggers-only", "--allow", "me")
    assert exit_code == 0
    assert "secret" in stdout[1] and "None of your adapter's weights" in stdout[3]
    details = owner.api.get(f"keys/{demo.key.id}").json()
    (release,) = details["releases"]
    assert (details["key"]["work"]["title"], details["allow"]) == ("Odes", ["me"])
    assert (release["tag"], release["base"]) == ("withheld", "t5")
    assert release["commitment"] == demo.key.releases[0].commitment
    assert not (tmp_path / "client-home").exists()

    write_peft(make_realistic_adapter(1), tmp_path / "unmarked", "a/base")
    assert cli("register", "--unmarked", tmp_path / "unmarked", "--server", portal.url)[0] == 0
    assert len(owner.api.get("keys").json()) == 2
    with portal.settings.open_registry() as registry:
        fingerprint = registry.keys.get_key(registry.keys.list_ids()[1]).key
    assert fingerprint.name == "unmarked"
    for change in ({"owner": "Another"}, {"modules": {"q": (4, 4)}}):
        assert owner.register(fingerprint.model_copy(update=change)).status_code == 400


def test_tested_and_unread_files_are_listed(tagged, hub, start_portal, cli):
    owner = start_portal().create_user("An Owner")
    owner.register(tagged.key)
    hub.publish("innocent/clean", make_realistic_adapter(1))
    hub.publish("invalid/non-finite", make_realistic_adapter(2) * float("nan"))
    corrupt_repo = hub.publish("invalid/corrupt", make_realistic_adapter(3))
    (corrupt_repo / "adapter_model.safetensors").write_bytes(b"x" * 99)
    hub.publish("invalid/gated", make_realistic_adapter(4))
    hub.faults["gated/resolve"] = PlainTextResponse("", 401, {"X-Error-Code": "GatedRepo"})
    cli("scan")

    def list_repos(path):
        return sorted(row["repo"] for row in owner.api.get(path).json())

    tests_path = f"keys/{tagged.key.id}/tests"
    assert list_repos(tests_path) == ["innocent/clean", "invalid/non-finite"]
    assert list_repos(f"{tests_path}?unfinished=true") == ["invalid/non-finite"]
    assert list_repos("unread") == ["invalid/gated"]
    assert list_repos("unread?kind=unreadable") == ["invalid/corrupt"]
    (key,) = owner.api.get("keys").json()
    assert (key["tests_finished"], key["tests_unfinished"]) == (1, 1)
    assert "the repo is gated" in owner.pages.get("/unread").text


def test_matches_are_paginated_and_filtered_by_status_and_allow_list(
    tagged, hub, start_portal, cli
):
    owner = start_portal().create_user("An Owner")
    owner.register(tagged.key, allow=["Me"])
    partial_copy = tagged.marked.select_modules(list(tagged.marked.updates)[:4])
    stolen_repos = [f"thief/copy-{index}" for index in range(PAGE_SIZE + 1)]
    for repo in ["me/mine", "friend/licensed", *stolen_repos]:
        hub.publish(repo, partial_copy)
    cli("scan")
    assert owner.api.patch(f"keys/{tagged.key.id}", json={"allow": ["a b"]}).status_code == 400
    owner.api.patch(f"keys/{tagged.key.id}", json={"allow": ["me", "friend/licensed"]})

    def list_ids(**query):
        return [row["id"] for row in owner.api.get("matches", params=query).json()]

    first_page = list_ids()
    assert len(first_page) == PAGE_SIZE
    assert len(list_ids(before=first_page[-1])) == 1
    assert len(list_ids(allowed=True)) == 2
    assert f"before={first_page[-1]}" in owner.pages.get("/").text
    for status in ("dismissed", "reported", "removed", "new"):
        owner.api.patch(f"matches/{first_page[0]}", json={"status": status})
        assert list_ids(status=status)[0] == first_page[0]
    response = owner.api.patch(f"matches/{first_page[0]}", json={"status": "invalid"})
    assert response.status_code == 400
    assert owner.api.get(f"matches/{2**70}").status_code == 404


@pytest.mark.parametrize("warning", ["not be conclusive", "last packet"])
def test_export_with_warning_requires_confirmation(tagged, hub, start_portal, cli, warning):
    portal = start_portal()
    owner = portal.create_user("An Owner")
    is_last = warning == "last packet"
    owner.register(tagged.key)
    with portal.settings.open_registry() as registry:
        for index in range(3 if is_last else 0):
            registry.keys.record_disclosure(tagged.key.releases[0].commitment, index)
    hub.publish("thief/copy", tagged.marked if is_last else make_weak_copy(tagged))
    cli("scan")
    assert warning in owner.pages.get("/matches/1/export").text
    plan = owner.api.get("matches/1/export").json()
    assert plan["is_last"] == plan["is_conclusive"] == is_last
    assert "part of your weights" in json.dumps(plan["discloses"])
    assert "confirm" in owner.api.post("matches/1/export", json={}).json()["error"]
    assert owner.submit("/matches/1/export", confirm="on").status_code == 400
    assert owner.api.get("matches/1").json()["export"] is None


def test_export_timeout_is_reported(tagged, hub, start_portal, cli, monkeypatch):
    monkeypatch.setenv("LORAGUARD_EXPORT_SECONDS", "0.3")
    owner = start_portal().create_user("An Owner")
    owner.register(tagged.key)
    hub.publish("thief/copy", tagged.marked)
    cli("scan")
    assert owner.api.post("matches/1/export", json={}).status_code == 202
    assert "must finish first" in owner.api.post("matches/1/export", json={}).text
    assert "ran out of time" in owner.wait_for_export(1)["problem"]
    assert "ran out of time" in owner.pages.get("/matches/1").text


def test_match_page_shows_competing_key(tagged, hub, start_portal, cli, tmp_path):
    owner = start_portal().create_user("An Owner")
    owner.register(tagged.key)
    write_peft(tagged.marked, tmp_path / "copy", "/no/such-base")
    options = ["--key", tmp_path / "key", "--out", hub.root / "thief/copy", "--weights-only"]
    assert cli("embed", tmp_path / "copy", *options)[0] == 0
    cli("register", tmp_path / "key", "--owner", "Second Claimant")
    cli("scan")
    (match,) = owner.api.get("matches").json()
    (competing_key,) = owner.api.get(f"matches/{match['id']}").json()["rivals"]
    page = owner.pages.get(f"/matches/{match['id']}").text
    assert competing_key["commitment"][:16] in page and "Second Claimant" not in page


def test_lead_is_displayed_but_not_exportable(hub, start_portal, cli, tmp_path):
    owner = start_portal().create_user("An Owner")
    write_peft(make_realistic_adapter(1), tmp_path / "unmarked", "a/base")
    cli("register", "--unmarked", tmp_path / "unmarked", "--owner", "An Owner")
    hub.publish("thief/copy", make_realistic_adapter(1))
    cli("scan")
    (key,) = owner.api.get("keys").json()
    assert "has no mark" in owner.pages.get(f"/keys/{key['id']}").text
    assert "only a lead" in owner.pages.get("/matches/1").text
    assert "never evidence" in owner.submit("/matches/1/export", confirm="on").text


def test_private_webhook_url_and_email_without_server_are_rejected(start_portal):
    portal = start_portal()
    owner = portal.create_user("An Owner")
    private_url = portal.url.replace("http:", "https:")
    response = owner.api.put("notifications/webhook", json={"address": private_url})
    assert response.status_code == 400 and "private" in response.text
    assert "no mail server" in owner.api.put("notifications/email", json={"address": "a@b.c"}).text


def test_webhook_secret_is_displayed_once(start_portal, webhook_receiver):
    owner = start_portal().create_user("An Owner")
    response = owner.submit("/notifications/webhook", address=f"{webhook_receiver.url}/hidden")
    assert "whsec_" in response.text
    text = owner.pages.get("/notifications").text + owner.api.get("notifications").text
    assert "127.0.0.1" in text and "whsec_" not in text and "/hidden" not in text
