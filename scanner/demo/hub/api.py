"""`/api/models`, and the dependencies that find a request's repo or fail as the Hub does."""

import base64
import json
from bisect import bisect_right
from datetime import UTC, datetime
from itertools import islice
from pathlib import PurePosixPath
from typing import Annotated, Any
from urllib.parse import parse_qs, unquote

import yaml
from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.responses import JSONResponse
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from scanner.demo.hub.repos import MAIN_REF, Commit, Repo, RepoFile, find_repo, list_repos
from watermarking.errors import escape_surrogates

Json = dict[str, Any]

MAX_PAGE_SIZE = 1000
COMMITS_PAGE_SIZE = 50
_SORTS = ("trendingScore", "createdAt", "lastModified", "downloads", "likes", "likes30d")
DEFAULT_FIELDS = ("createdAt", "downloads", "likes", "modelId", "private", "tags", "trendingScore")
FULL_FIELDS = (*DEFAULT_FIELDS, "author", "disabled", "gated", "lastModified", "sha", "siblings")
EMPTY_FIELDS = (
    "baseModels",
    "cardData",
    "config",
    "downloadsAllTime",
    "library_name",
    "pipeline_tag",
    "safetensors",
    "spaces",
    "transformersInfo",
)
"""These are accepted in `expand` and omitted, as the Hub omits the fields that are unset."""

router = APIRouter(prefix="/api/models")


def _create_hub_error(status: int, message: str, code: str | None = None) -> HTTPException:
    headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
    return HTTPException(status, message, headers)


def create_missing_entry_error(commit: Commit) -> HTTPException:
    """Create the Hub's error for a path that `commit` does not have."""
    headers = {"X-Error-Message": "Entry not found", "X-Error-Code": "EntryNotFound"}
    return HTTPException(404, "Entry not found", headers | {"X-Repo-Commit": commit.id})


def _get_requested_repo(request: Request, account: str, name: str) -> Repo:
    repo = find_repo(request.app.state.root, account, name)
    if repo is None or repo.metadata.private:
        if "authorization" in request.headers:
            raise _create_hub_error(404, "Repository not found", "RepoNotFound")
        raise _create_hub_error(401, "Invalid username or password.")
    if repo.metadata.disabled:
        raise _create_hub_error(403, "Access to this resource is disabled.")
    current_id = repo.metadata.renamed_to or repo.id
    if current_id != f"{account}/{name}":
        if current_id != repo.id:
            request.app.state.histories.move_history(repo.id, current_id)
        path = request.scope["raw_path"].decode().replace(f"{account}/{name}", current_id, 1)
        query = request.scope["query_string"].decode()
        raise HTTPException(307, "Moved", {"Location": f"{path}?{query}".rstrip("?")})
    return repo


RequestedRepo = Annotated[Repo, Depends(_get_requested_repo)]


def _has_access(request: Request, repo: Repo) -> bool:
    """Return whether `request` may read the files of `repo`."""
    token = request.headers.get("Authorization", "").removeprefix("Bearer ")
    return not repo.metadata.gated or token in repo.metadata.granted_tokens


async def _get_accessible_repo(request: Request, repo: RequestedRepo) -> Repo:
    if not _has_access(request, repo):
        status = 403 if "authorization" in request.headers else 401
        raise _create_hub_error(status, "Access to this model is restricted.", "GatedRepo")
    return repo


def _get_requested_commit(request: Request, repo: RequestedRepo) -> Commit:
    revision = unquote(request.path_params.get("revision", "main"))
    commit: Commit | None = request.app.state.histories.find_commit(repo, revision)
    if commit is None:
        raise _create_hub_error(404, "Invalid rev id", "RevisionNotFound")
    return commit


AccessibleRepo = Annotated[Repo, Depends(_get_accessible_repo)]
RequestedCommit = Annotated[Commit, Depends(_get_requested_commit)]


@router.get("")
def list_models(
    request: Request,
    sort: str = "trendingScore",
    limit: int = MAX_PAGE_SIZE,
    cursor: str | None = None,
    full: bool = False,
) -> JSONResponse:
    """List the newest first under every `sort`, since directories have no likes or downloads."""
    if sort not in _SORTS:
        raise _create_hub_error(400, "Invalid sort parameter")
    state = request.app.state
    page_size = max(1, min(limit, MAX_PAGE_SIZE))
    # Walking the directories again for every page would take quadratic time.
    if not (cursor and state.listing):
        state.listing = sorted(list_repos(state.root), key=_get_sort_key)
    start = bisect_right(state.listing, _decode_cursor(cursor), key=_get_sort_key) if cursor else 0
    matching_repos = (repo for repo in state.listing[start:] if _matches_query(request, repo))
    repos = list(islice(matching_repos, page_size + 1))
    page = repos[:page_size]
    headers = {}
    if len(page) < len(repos):
        position = json.dumps(_get_sort_key(page[-1]))
        next_cursor = base64.urlsafe_b64encode(position.encode()).decode()
        headers["Link"] = f'<{request.url.include_query_params(cursor=next_cursor)}>; rel="next"'
    fields = _parse_fields(request, full)
    entries = [
        _build_model_entry(repo, state.histories.record_refs(repo)[MAIN_REF], [*fields, sort])
        for repo in (Repo(listed_repo.id, listed_repo.directory) for listed_repo in page)
        if repo.directory.is_dir()
    ]
    return JSONResponse(entries, headers=headers)


@router.get("/{account}/{name}")
@router.get("/{account}/{name}/revision/{revision:path}")
def get_model_info(
    request: Request, repo: RequestedRepo, commit: RequestedCommit, blobs: bool = False
) -> Json:
    entry = _build_model_entry(repo, commit, _parse_fields(request, full=True))
    for sibling in entry.get("siblings", []) if blobs else []:
        file = commit.files[sibling["rfilename"]]
        sibling |= {"blobId": file.blob_id, "size": file.size}
        if file.is_lfs:
            sibling["lfs"] = _build_lfs_entry(file, "sha256", not _has_access(request, repo))
    return entry


@router.get("/{account}/{name}/tree/{revision}")
@router.get("/{account}/{name}/tree/{revision}/{directory:path}")
def list_tree(
    request: Request,
    repo: RequestedRepo,
    commit: RequestedCommit,
    directory: str = "",
    recursive: bool = False,
    cursor: int = 0,
) -> JSONResponse:
    entries = _build_tree_entries(commit, mask=not _has_access(request, repo))
    if directory and directory not in entries:
        raise create_missing_entry_error(commit)
    children = [
        entry
        for path, entry in entries.items()
        if PurePosixPath(directory) in PurePosixPath(path).parents[: None if recursive else 1]
    ]
    return _create_page(request, children, cursor, MAX_PAGE_SIZE)


@router.post("/{account}/{name}/paths-info/{revision:path}")
async def get_paths_info(
    request: Request, repo: AccessibleRepo, commit: RequestedCommit
) -> list[Json]:
    entries = _build_tree_entries(commit)
    paths = parse_qs((await request.body()).decode()).get("paths", [])
    return [entries[path] for path in paths if path in entries]


@router.get("/{account}/{name}/commits/{revision:path}")
def list_commits(
    request: Request, repo: RequestedRepo, head: RequestedCommit, cursor: int = 0
) -> JSONResponse:
    shared_fields = {"title": "Upload", "message": "", "authors": [{"user": repo.id.split("/")[0]}]}
    entries = [
        {"id": commit.id, "date": _format_timestamp(commit.date), **shared_fields}
        for commit in request.app.state.histories.list_commits(repo, head)
    ]
    response = _create_page(request, entries, cursor, COMMITS_PAGE_SIZE)
    response.headers["X-Total-Count"] = str(len(entries))
    return response


@router.get("/{account}/{name}/refs")
def list_refs(request: Request, repo: RequestedRepo, include_prs: bool = False) -> Json:
    heads = request.app.state.histories.record_refs(repo)
    prefixes = {"branches": "refs/heads/", "tags": "refs/tags/", "converts": "refs/convert/"}
    if include_prs:
        prefixes["pullRequests"] = "refs/pr/"
    return {
        kind: [
            {"name": ref.removeprefix(prefix), "ref": ref, "targetCommit": head.id}
            for ref, head in heads.items()
            if ref.startswith(prefix)
        ]
        for kind, prefix in prefixes.items()
    }


@router.get("/{account}/{name}/auth-check")
def check_access(repo: AccessibleRepo) -> str:
    return repo.id


def _create_page(request: Request, entries: list[Json], start: int, page_size: int) -> JSONResponse:
    stop = start + page_size
    response = JSONResponse(entries[start:stop])
    if stop < len(entries):
        url = request.url.replace(path=request.scope["raw_path"].decode())
        response.headers["Link"] = f'<{url.include_query_params(cursor=stop)}>; rel="next"'
    return response


def _matches_query(request: Request, repo: Repo) -> bool:
    query = request.query_params
    tags = {tag for value in query.getlist("filter") for tag in value.split(",")}
    return (
        not (repo.metadata.private or repo.metadata.renamed_to)
        and query.get("search", "").lower() in repo.id.lower()
        and query.get("author") in (None, repo.id.partition("/")[0])
        and (not tags or tags.issubset(_parse_tags(repo)))
    )


def _parse_fields(request: Request, full: bool) -> list[str]:
    fields = request.query_params.getlist("expand") + request.query_params.getlist("expand[]")
    if not set(fields) <= {*FULL_FIELDS, *EMPTY_FIELDS}:
        raise _create_hub_error(400, "Invalid expand parameter")
    return fields or list(FULL_FIELDS if full else DEFAULT_FIELDS)


def _get_sort_key(repo: Repo) -> tuple[int, str]:
    return -(round(repo.modified.timestamp() * 10**6) // 1000), repo.internal_id


def _decode_cursor(cursor: str) -> tuple[int, str]:
    try:
        timestamp, internal_id = json.loads(base64.urlsafe_b64decode(cursor))
        return int(timestamp), str(internal_id)
    except (ValueError, TypeError) as error:
        raise _create_hub_error(400, "Invalid cursor") from error


def _build_model_entry(repo: Repo, commit: Commit, fields: list[str]) -> Json:
    values = {
        "author": repo.id.partition("/")[0],
        "createdAt": _format_timestamp(repo.metadata.created or repo.modified),
        "disabled": repo.metadata.disabled,
        "downloads": 0,
        "gated": "manual" if repo.metadata.gated else False,
        "lastModified": _format_timestamp(repo.modified),
        "likes": 0,
        "modelId": repo.id,
        "private": False,
        "sha": commit.id,
        "siblings": [{"rfilename": name} for name in commit.files],
        "tags": _parse_tags(repo) if "tags" in fields else None,
        "trendingScore": 0,
    }
    selected_values = {field: values[field] for field in fields if field in values}
    return {"_id": repo.internal_id, "id": repo.id} | selected_values


def _format_timestamp(timestamp: datetime) -> str:
    return timestamp.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _parse_tags(repo: Repo) -> list[str]:
    """Derive the tags from the model card's front matter, as the Hub does."""
    readme = repo.files.get("README.md")
    header = readme and REGEX_YAML_BLOCK.search(readme.path.read_text("utf-8", "replace"))
    try:
        card = yaml.safe_load(header[2]) if header else None
    except Exception:  # PyYAML also raises ValueError, OverflowError and RecursionError.
        card = None
    if not isinstance(card, dict):
        return []

    def get_strings(field: str) -> list[str]:
        values = card[field] if isinstance(card.get(field), list) else [card.get(field)]
        return [escape_surrogates(value) for value in values if isinstance(value, str)]

    tags = get_strings("library_name") + get_strings("tags")
    for base in get_strings("base_model"):
        tags += [f"base_model:{base}", f"base_model:adapter:{base}"]
    return tags


def _build_tree_entries(commit: Commit, *, mask: bool = False) -> dict[str, Json]:
    """Describe every file and directory, by path. `mask` hides LFS hashes, as in a gated repo."""
    entries: dict[str, Json] = {}
    for name, file in commit.files.items():
        for parent in map(str, PurePosixPath(name).parents[:-1]):
            entries[parent] = {"type": "directory", "oid": commit.id, "size": 0, "path": parent}
        entries[name] = {"type": "file", "oid": file.blob_id, "size": file.size, "path": name}
        if file.is_lfs:
            entries[name]["lfs"] = _build_lfs_entry(file, "oid", mask)
    return entries


def _build_lfs_entry(file: RepoFile, hash_field: str, mask: bool) -> Json:
    sha256 = "*" * 64 if mask else file.sha256
    return {hash_field: sha256, "size": file.size, "pointerSize": len(file.git_blob)}
