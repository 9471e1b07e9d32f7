"""The local Hub, tested with the real huggingface_hub client."""

import hashlib

import pytest
from fixtures.bases import make_random_adapter
from huggingface_hub import HfApi, errors, get_session

ADAPTER = make_random_adapter({"q": (4, 4)})
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def api(hub):
    hub.publish("some/one", ADAPTER)
    hub.publish("some/one/checkpoint 1", ADAPTER)
    (hub.root / "some/one/README.md").write_text("---\ntags: [lora]\nbase_model: a/b\n---\n")
    return HfApi(endpoint=hub.url, token="a-token")


def test_listing_is_paged_sorted_and_filtered(api, hub, monkeypatch):
    monkeypatch.setattr("scanner.demo.hub.api.MAX_PAGE_SIZE", 2)
    for index in range(4):
        hub.publish(f"other/repo{index}", ADAPTER)
    models = list(api.list_models(sort="last_modified", expand=["sha", "siblings"]))
    assert len({model.id for model in models}) == 5
    assert len(hub.list_request_paths("/api/models")) == 3
    timestamps = [model.last_modified for model in models]
    assert timestamps == sorted(timestamps, reverse=True)
    filtered_models = api.list_models(filter=["lora", "base_model:adapter:a/b"])
    assert [model.id for model in filtered_models] == ["some/one"]


def test_files_download_in_full_and_by_range(api, hub, tmp_path):
    api.snapshot_download("some/one", local_dir=tmp_path / "out")
    for name in (WEIGHTS, "checkpoint 1/adapter_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (hub.root / "some/one" / name).read_bytes()
    assert len(api.parse_safetensors_file_metadata("some/one", WEIGHTS).tensors) == 2
    (entry,) = api.get_paths_info("some/one", [WEIGHTS, "missing"])
    assert entry.lfs.sha256 == hashlib.sha256((tmp_path / "out" / WEIGHTS).read_bytes()).hexdigest()


def test_file_change_creates_commit_on_main(api, hub):
    old_commit = api.model_info("some/one").sha
    (hub.root / "some/one/notes.txt").write_text("new")
    new_commit = api.model_info("some/one", files_metadata=True).sha
    assert new_commit != old_commit
    assert api.list_repo_refs("some/one").branches[0].target_commit == new_commit
    assert api.list_repo_commits("some/one")[0].commit_id == new_commit


def test_errors_map_to_client_exceptions(api, tmp_path):
    with pytest.raises(errors.RepositoryNotFoundError):
        api.model_info("no/such")
    with pytest.raises(errors.RevisionNotFoundError):
        api.model_info("some/one", revision="refs/pr/1")
    with pytest.raises(errors.RemoteEntryNotFoundError):
        api.hf_hub_download("some/one", "missing", local_dir=tmp_path / "out")


@pytest.mark.parametrize("path", ["link", "%2e%2e/%2e%2e/%2e%2e/secret", ".git/config"])
def test_path_outside_repo_is_not_served(api, hub, path):
    (hub.root.parent / "secret").write_text("secret")
    (hub.root / "some/one/link").symlink_to(hub.root.parent / "secret")
    (hub.root / "some/one/.git").mkdir()
    (hub.root / "some/one/.git/config").write_text("secret")
    assert get_session().get(f"{hub.url}/some/one/resolve/main/{path}").status_code == 404


def list_commit_ids(api, revision="main"):
    return [commit.commit_id for commit in api.list_repo_commits("some/one", revision=revision)]


def download_bytes(hub, revision, path=WEIGHTS):
    response = get_session().get(f"{hub.url}/some/one/resolve/{revision}/{path}")
    return response.content if response.is_success else response.status_code


def test_earlier_commits_are_listed_and_resolve(api, hub, monkeypatch):
    monkeypatch.setattr("scanner.demo.hub.api.COMMITS_PAGE_SIZE", 2)
    path = hub.root / "some/one" / WEIGHTS
    original = path.read_bytes()
    (first_commit,) = (model.sha for model in api.list_models(expand=["sha"]))
    path.write_bytes(b"overwritten")
    second_commit = hub.commit("some/one")
    path.unlink()
    assert list_commit_ids(api) == [api.model_info("some/one").sha, second_commit, first_commit]
    assert download_bytes(hub, first_commit) == original
    assert download_bytes(hub, second_commit) == b"overwritten"
    assert download_bytes(hub, "main") == 404


def test_file_over_copy_limit_resolves_only_while_unchanged(api, hub, monkeypatch):
    monkeypatch.setattr("scanner.demo.hub.repos.MAX_COPIED_FILE_BYTES", 0)
    path = hub.root / "some/one" / WEIGHTS
    commit = hub.commit("some/one")
    assert download_bytes(hub, commit) == path.read_bytes()
    path.write_bytes(b"overwritten")
    assert download_bytes(hub, commit) == 404


def test_branches_tags_and_pull_requests_have_separate_histories(api, hub):
    main_commit = hub.commit("some/one")
    hub.create_ref("some/one", "refs/tags/v1", main_commit)
    for ref in ("heads/dev", "pr/1"):
        (hub.publish(f"some/one/.refs/{ref}", ADAPTER) / "ref.txt").write_text(ref)
    refs = api.list_repo_refs("some/one", include_pull_requests=True)
    assert [ref.name for ref in refs.branches + refs.tags] == ["main", "dev", "v1"]
    assert list_commit_ids(api) == list_commit_ids(api, "v1") == [main_commit]
    assert list_commit_ids(api, "refs/pr/1") == [refs.pull_requests[0].target_commit, main_commit]
    assert download_bytes(hub, "dev", "ref.txt") == b"heads/dev"
    assert download_bytes(hub, "refs%2Fpr%2F1", "ref.txt") == b"pr/1"
    assert "ref.txt" in api.list_repo_files("some/one", revision="refs/pr/1")
    assert download_bytes(hub, "main", "ref.txt") == 404


@pytest.mark.parametrize("prune_unreachable", [False, True])
def test_squash_removes_earlier_commits_from_main(api, hub, prune_unreachable):
    content = download_bytes(hub, "main")
    old_commit = hub.commit("some/one")
    new_commit = hub.squash("some/one", prune_unreachable)
    assert list_commit_ids(api) == [new_commit] != [old_commit]
    assert download_bytes(hub, old_commit) == (404 if prune_unreachable else content)


def test_wrong_case_and_renamed_ids_redirect(api, hub):
    assert api.model_info("SOME/One").id == "some/one"
    first_commit = hub.commit("some/one")
    (hub.root / "some/one").rename(hub.root / "some/two")
    (hub.root / "some/two/README.md").unlink()
    hub.set_metadata("some/one", renamed_to="some/two")
    info = api.model_info("Some/one", revision=first_commit)
    assert (info.id, info.sha) == ("some/two", first_commit)


def test_gated_repo_rejects_paths_info_and_masks_hashes(api, hub):
    hub.set_metadata("some/one", gated=True, granted_tokens=["granted"])
    for token, expected_status in ((False, 401), ("a-token", 403)):
        with pytest.raises(errors.GatedRepoError) as error_info:
            api.get_paths_info("some/one", [WEIGHTS], token=token)
        assert error_info.value.response.status_code == expected_status
    entries = {entry.path: entry for entry in api.list_repo_tree("some/one")}
    assert entries[WEIGHTS].lfs.sha256 == "*" * 64
    (entry,) = api.get_paths_info("some/one", [WEIGHTS], token="granted")
    assert "*" not in entry.lfs.sha256


def test_cdn_urls_are_signed_expire_and_bind_the_resolved_range(api, hub):
    def resolve_url(**headers):
        url = f"{hub.url}/some/one/resolve/main/{WEIGHTS}"
        return get_session().get(url, headers=headers, follow_redirects=False).headers["Location"]

    def get_status(url, byte_range="bytes=0-7"):
        return get_session().get(url, headers={"Range": byte_range}).status_code

    unbound_url, bound_url = resolve_url(), resolve_url(Range="bytes=0-7")
    assert not unbound_url.startswith(hub.url)
    assert (
        get_status(unbound_url)
        == get_status(unbound_url, "bytes=8-9")
        == get_status(bound_url)
        == 206
    )
    assert get_status(bound_url, "bytes=8-9") == 403
    assert get_status(unbound_url.replace("expires=", "expires=9")) == 403
    assert get_status(unbound_url.replace("localhost", "127.0.0.1")) == 403
    hub.app.state.cdn.url_lifetime_seconds = 0
    assert get_status(resolve_url()) == 403


@pytest.mark.parametrize("line", [r'license: "\UFFFFFFFF"', "x: 2024-13-45", r'tags: ["\ud800"]'])
def test_malformed_card_does_not_fail_listing(api, hub, line):
    (hub.root / "some/one/README.md").write_text(f"---\n{line}\n---\n")
    assert [model.id for model in api.list_models()] == ["some/one"]
