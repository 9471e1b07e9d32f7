"""The Hugging Face implementation of `ModelSource`."""

import json
import re
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from threading import Event
from typing import TypeVar
from urllib.parse import quote

from cachetools import LRUCache
from pydantic import AwareDatetime, BaseModel, Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from registry.candidates import Location
from scanner.settings import Settings
from scanner.sources.huggingface.resolver import DIGEST_PATTERN, ResolverSource, get_file_url
from scanner.sources.interface import (
    ListedRepo,
    ListingPage,
    Ref,
    RemoteAdapter,
    RepoFile,
    RepoRefs,
    SourceError,
)
from watermarking.dialects.filenames import get_config_path
from watermarking.errors import format_error

MAX_COMMIT_PAGES = 1000
MAX_FILE_LISTS = 64
_PAGE_LIMIT = "limit=1000&"
_FALLBACK_PAGE_LIMIT = "limit=25&"

_Schema = TypeVar("_Schema")


class _RepoId(BaseModel):
    id: str = Field(pattern=r"^[\w.-]+(/[\w.-]+)?$")


class _ListedFile(TypedDict):
    rfilename: str


class _ListingEntry(_RepoId):
    modified: AwareDatetime | None = Field(default=None, alias="lastModified")
    created: AwareDatetime | None = Field(default=None, alias="createdAt")
    sha: str | None = Field(default=None, pattern=DIGEST_PATTERN)
    siblings: list[_ListedFile] = []
    disabled: bool = False

    def to_repo(self) -> ListedRepo:
        paths = [sibling["rfilename"] for sibling in self.siblings]
        return ListedRepo(self.id, self.modified, self.created, self.sha, paths, self.disabled)


class _LfsPointer(BaseModel):
    sha256: str = ""


class _Sibling(BaseModel):
    rfilename: str
    size: int = -1
    blob_id: str = Field(default="", alias="blobId")
    lfs: _LfsPointer | None = None

    def to_file(self) -> RepoFile | None:
        """Return None if the size or the hash is missing or masked."""
        digest = self.lfs.sha256 if self.lfs else self.blob_id
        if self.size < 0 or not re.fullmatch(DIGEST_PATTERN, digest):
            return None
        return RepoFile(self.rfilename, self.size, digest, digest if self.lfs else None)


class _ModelInfo(_RepoId):
    """The response to a model info request with `blobs=true`."""

    sha: str = Field(pattern=DIGEST_PATTERN)
    gated: bool | str = False
    siblings: list[_Sibling] = []

    @cached_property
    def files(self) -> dict[str, RepoFile | None]:
        return {sibling.rfilename: sibling.to_file() for sibling in self.siblings}


class _GitRef(BaseModel):
    ref: str
    target_commit: str = Field(alias="targetCommit")


class _GitRefs(BaseModel):
    branches: list[_GitRef]
    tags: list[_GitRef]
    pull_requests: list[_GitRef] = Field(default=[], alias="pullRequests")


class _Commit(BaseModel):
    id: str


class HuggingFaceSource(ResolverSource):
    """Prefers the resolver to the API where it can, since the resolver's quota is much larger."""

    def __init__(self, settings: Settings, endpoint: str, stop: Event) -> None:
        super().__init__(settings, endpoint, stop)
        self._listed_repos: set[str] = set()
        self._file_lists = LRUCache[tuple[str, str], Future[_ModelInfo | None]](MAX_FILE_LISTS)

    def get_first_page_url(self) -> str:
        """Use no tag filter, since uploaders control tags."""
        fields = "expand=sha&expand=createdAt&expand=lastModified&expand=siblings"
        return f"{self.endpoint}/api/models?sort=lastModified&{_PAGE_LIMIT}{fields}"

    def read_page(self, url: str) -> ListingPage:
        """`list_models` hides its cursor, stops at a malformed entry and follows any link."""
        try:
            body, next_url = self._client.read_json(url)
        except SourceError as error:
            if error.status < 500 or _PAGE_LIMIT not in url:
                raise
            # The Hub times out on some pages whose repos have many files.
            body, next_url = self._client.read_json(url.replace(_PAGE_LIMIT, _FALLBACK_PAGE_LIMIT))
            next_url = next_url and next_url.replace(_FALLBACK_PAGE_LIMIT, _PAGE_LIMIT)
        entries = None
        with suppress(ValueError, RecursionError):
            entries = json.loads(body)
        if not isinstance(entries, list):
            raise SourceError(f"{self.endpoint} did not answer with a list of models")
        if next_url and (next_url == url or not self._client.is_same_origin(next_url)):
            raise SourceError(f"the listing at {self.endpoint} links to another site or to itself")
        page = ListingPage([], [], next_url)
        for entry in entries:
            try:
                page.repos.append(_ListingEntry.model_validate(entry).to_repo())
            except ValidationError as error:
                repo = entry.get("id") if isinstance(entry, dict) else None
                page.malformed.append(f"{str(repo)[:200]}: {format_error(error)}")
                if isinstance(repo, str):
                    # A failure must not block the page, and the next full recrawl retries the repo.
                    with suppress(SourceError):
                        # The date is dropped, since it may disagree with the listing's order.
                        page.repos.append(self.read_repo(repo)._replace(modified=None))
        if len(page.malformed) > 1 and not page.repos:
            raise SourceError(f"no entry of the listing could be read, such as {page.malformed[0]}")
        return page

    def read_repo(self, repo: str) -> ListedRepo:
        try:
            url = f"{self.endpoint}/api/models/{_RepoId(id=repo).id}"
            body, _ = self._client.read_json(url)
            return _ListingEntry.model_validate_json(body).to_repo()
        except ValidationError as error:
            message = f"the metadata of {repo[:200]} is malformed: {format_error(error)}"
            raise SourceError(message, "unreadable") from error

    def list_refs(self, repo: str, include_pull_requests: bool = False) -> RepoRefs:
        query = "?include_prs=1" if include_pull_requests else ""
        url = f"{self._client.get_repo_url(repo)}/refs{query}"
        refs, _ = self._read_api(url, _GitRefs, "list of refs")
        groups = (refs.branches, refs.tags, refs.pull_requests)
        return RepoRefs(*([Ref(ref.ref, ref.target_commit) for ref in group] for group in groups))

    def list_commit_ids(self, repo: str, revision: str) -> list[str]:
        url = f"{self._client.get_repo_url(repo)}/commits/{quote(revision, safe='')}"
        commit_ids = []
        for _ in range(MAX_COMMIT_PAGES):
            commits, next_url = self._read_api(url, list[_Commit], "list of commits")
            commit_ids += [commit.id for commit in commits]
            if not next_url:
                return commit_ids
            if not self._client.is_same_origin(url := next_url):
                raise SourceError(f"the commit list at {self.endpoint} links to another origin")
        raise SourceError(f"the commit list has more than {MAX_COMMIT_PAGES} pages")

    def list_files(self, repo: str) -> dict[str, RemoteAdapter]:
        info = self._request_file_list(repo, "main")
        locations = (Location(self.endpoint, info.id, info.sha, path) for path in info.files)
        remotes = (self._find_adapter(location, info) for location in locations)
        return {remote.location.path: remote for remote in remotes if remote}

    def resolve_adapters(self, locations: Sequence[Location]) -> list[RemoteAdapter | None]:
        repo, commit = locations[0].repo, locations[0].commit
        file_list = self._get_file_list(repo, commit, may_request=len(locations) > 1)
        return [self._find_adapter(location, file_list) for location in locations]

    def _read_api(self, url: str, schema: type[_Schema], name: str) -> tuple[_Schema, str | None]:
        """Return the validated response and its next page's URL. `name` is for error messages."""
        body, next_url = self._client.read_json(url)
        try:
            return TypeAdapter(schema).validate_json(body), next_url
        except ValidationError as error:
            raise SourceError(f"the Hub's {name} is malformed: {format_error(error)}") from error

    def _get_file_list(self, repo: str, commit: str, may_request: bool) -> _ModelInfo | None:
        """Return the commit's file list, if available. Request at most one per repo, ever."""
        with self._lock:
            future = self._file_lists.get((repo, commit))
            is_first_request = may_request and repo not in self._listed_repos
            if is_first_request:
                self._listed_repos.add(repo)
                future = self._file_lists[repo, commit] = Future()
        if future and is_first_request:
            file_list = None
            try:
                with suppress(SourceError):
                    file_list = self._request_file_list(repo, commit)
            finally:
                future.set_result(file_list)
        return future.result() if future else None

    def _request_file_list(self, repo: str, revision: str) -> _ModelInfo:
        url = f"{self._client.get_repo_url(repo)}/revision/{quote(revision, safe='')}?blobs=true"
        info, _ = self._read_api(url, _ModelInfo, "list of files")
        if info.gated and info.files:
            # A gated repo's metadata is public. Only the resolver reports whether we have access.
            location = Location(self.endpoint, info.id, info.sha, max(info.files))
            self._client.head_file(get_file_url(location, location.path))
        return info

    def _find_adapter(self, location: Location, info: _ModelInfo | None) -> RemoteAdapter | None:
        """Find the weights and the config in `info`, or else through the resolver."""
        files = info.files if info else {}
        if info and (weights := files.get(location.path)):
            repo = info.id
        else:
            repo, weights = self._resolve_file(location, location.path)
        if weights is None:
            return None
        config_path = get_config_path(location.path)
        config = files.get(config_path)
        is_config_absent = location.path in files and config_path not in files
        if not (config or is_config_absent):
            _, config = self._resolve_file(location, config_path)
        return RemoteAdapter(replace(location, repo=repo), weights, config)
