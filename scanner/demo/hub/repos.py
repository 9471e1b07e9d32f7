"""Directories as repos. Every state of a directory that the server observes becomes a commit."""

import hashlib
import re
import shutil
import tempfile
import weakref
from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from pathlib import Path
from threading import Lock

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from pydantic import AwareDatetime, BaseModel, ConfigDict

from watermarking.files import compute_sha256

MAIN_REF = "refs/heads/main"
MAX_COPIED_FILE_BYTES = 2**28
MAX_COPIED_TOTAL_BYTES = 2**32
"""Beyond these limits, a commit's LFS file can be downloaded only while it is unchanged on disk."""
_LFS_SUFFIXES = {".bin", ".ckpt", ".gguf", ".model", ".pt", ".pth", ".safetensors"}
_EXCLUDED_NAME = re.compile(r"(^|/)\.|[\udc80-\udcff]")
_MAX_GIT_BYTES = 10 * 2**20


@dataclass(frozen=True)
class RepoFile:
    path: Path
    size: int
    sha256: str
    content_path: Path
    """A copy that is unaffected by changes to `path`, or else `path` itself."""

    @property
    def is_available(self) -> bool:
        is_copied = self.content_path != self.path
        return is_copied or (self.path.is_file() and _read_metadata(self.path) == self)

    @property
    def is_lfs(self) -> bool:
        return self.path.suffix in _LFS_SUFFIXES or self.size > _MAX_GIT_BYTES

    @property
    def git_blob(self) -> bytes:
        """The blob that git would store: the file itself, or its LFS pointer."""
        if not self.is_lfs:
            return self.content_path.read_bytes()
        spec = "version https://git-lfs.github.com/spec/v1"
        return f"{spec}\noid sha256:{self.sha256}\nsize {self.size}\n".encode()

    @property
    def blob_id(self) -> str:
        blob = self.git_blob
        return _compute_sha1(b"blob %d\0%b" % (len(blob), blob))


class RepoMetadata(BaseModel):
    """The schema of a repo's `.hub.json`."""

    model_config = ConfigDict(extra="forbid")

    private: bool = False
    gated: bool = False
    disabled: bool = False
    renamed_to: str | None = None
    created: AwareDatetime | None = None
    modified: AwareDatetime | None = None
    granted_tokens: list[str] = []
    """The tokens that may read a gated repo's files."""
    refs: dict[str, str] = {}
    """Commit ids by full ref name, such as refs/tags/v1."""
    squash_count: int = 0
    """Changing it replaces the history of main with one new commit."""
    prune_unreachable: bool = False
    """Whether commits that are in no ref's history stop resolving."""


@dataclass(frozen=True)
class Repo:
    id: str
    directory: Path
    ref: str = MAIN_REF

    @cached_property
    def metadata(self) -> RepoMetadata:
        path = self.directory / ".hub.json"
        return RepoMetadata.model_validate_json(path.read_bytes() if path.exists() else "{}")

    @cached_property
    def _file_paths(self) -> dict[str, Path]:
        """The files by name, except hidden files, non-UTF-8 names and links out of `directory`."""
        paths = {}
        resolved_directory = self.directory.resolve()
        for path in sorted(self.directory.rglob("*")):
            name = path.relative_to(self.directory).as_posix()
            if _EXCLUDED_NAME.search(name) or not path.is_file():
                continue
            if path.resolve().is_relative_to(resolved_directory):
                paths[name] = path
        return paths

    @cached_property
    def files(self) -> dict[str, RepoFile]:
        return {name: _read_metadata(path) for name, path in self._file_paths.items()}

    @cached_property
    def commit_id(self) -> str:
        """The commit id, which is derived from the names and hashes of the files."""
        salt = (self.metadata.squash_count or "") if self.ref == MAIN_REF else self.ref
        hashes = [(name, file.sha256) for name, file in self.files.items()]
        return _compute_sha1(f"{hashes}{salt}".encode())

    def list_ref_trees(self) -> list["Repo"]:
        """List the directories `.refs/{heads,tags,pr}/NAME`."""
        return [
            Repo(self.id, path, f"refs/{kind}/{path.name}")
            for kind in ("heads", "tags", "pr")
            for path in sorted(self.directory.glob(f".refs/{kind}/*/"))
            if path.resolve().is_relative_to(self.directory.resolve())
        ]

    @cached_property
    def modified(self) -> datetime:
        """The time of the latest change, by ctime, since copies and moves can preserve mtime."""
        ctimes = (path.stat().st_ctime for path in [self.directory, *self._file_paths.values()])
        return self.metadata.modified or datetime.fromtimestamp(max(ctimes), UTC)

    @property
    def internal_id(self) -> str:
        return _compute_sha1(self.id.encode())[:24]


@dataclass(frozen=True)
class Commit:
    id: str
    files: dict[str, RepoFile]
    date: datetime
    history_ids: tuple[str, ...]
    """The ids of this commit and its ancestors, newest first."""


@dataclass
class _RepoHistory:
    commits: dict[str, Commit] = field(default_factory=dict)
    heads: dict[str, Commit] = field(default_factory=dict)
    squash_count: int = 0


class Histories:
    """The histories of all repos. They last as long as the server, and never write to a repo."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._histories: dict[str, _RepoHistory] = defaultdict(_RepoHistory)
        self._copies: dict[str, Path] = {}
        self._copied_bytes = 0
        self._copy_directory = Path(tempfile.mkdtemp(prefix="loraguard-hub-"))
        weakref.finalize(self, shutil.rmtree, self._copy_directory, ignore_errors=True)

    def record_refs(self, repo: Repo) -> dict[str, Commit]:
        """Commit any change to the directories of `repo`. Return the commits by full ref name."""
        with self._lock:
            history = self._histories[repo.id]
            if history.squash_count != repo.metadata.squash_count:
                history.squash_count = repo.metadata.squash_count
                history.heads.pop(MAIN_REF, None)
            trees = [repo, *repo.list_ref_trees()]
            heads = {tree.ref: self._record_head(repo, tree) for tree in trees}
            history.heads = heads
            return {
                ref: history.commits[commit_id]
                for ref, commit_id in repo.metadata.refs.items()
                if commit_id in history.commits
            } | heads

    def find_commit(self, repo: Repo, revision: str) -> Commit | None:
        """Resolve a commit id, a branch or tag name, or a full ref such as refs/pr/1."""
        commits = self._histories[repo.id].commits
        if revision in commits and not repo.metadata.prune_unreachable:
            return commits[revision]
        refs = self.record_refs(repo)
        for ref in (revision, f"refs/heads/{revision}", f"refs/tags/{revision}"):
            if ref in refs:
                return refs[ref]
        is_reachable = any(revision in head.history_ids for head in refs.values())
        return commits[revision] if is_reachable else None

    def list_commits(self, repo: Repo, head: Commit) -> list[Commit]:
        return [self._histories[repo.id].commits[commit_id] for commit_id in head.history_ids]

    def move_history(self, old_id: str, new_id: str) -> None:
        """Transfer the commits recorded under a renamed repo's old id to its new id."""
        with self._lock:
            if history := self._histories.pop(old_id, None):
                history.commits = self._histories[new_id].commits | history.commits
                self._histories[new_id] = history

    def _record_head(self, repo: Repo, tree: Repo) -> Commit:
        history = self._histories[repo.id]
        head = history.heads.get(tree.ref)
        parent = head or history.heads.get(MAIN_REF)
        parent_ids = parent.history_ids if parent else ()
        ancestor_ids = (ancestor for ancestor in parent_ids if ancestor != tree.commit_id)
        date = head.date if head and head.id == tree.commit_id else repo.modified
        copies = {name: self._copy_file(file) for name, file in tree.files.items()}
        commit = Commit(tree.commit_id, copies, date, (tree.commit_id, *ancestor_ids))
        history.commits[tree.commit_id] = history.heads[tree.ref] = commit
        return commit

    def _copy_file(self, file: RepoFile) -> RepoFile:
        """Copy the content of `file`, since the original can be overwritten."""
        if file.sha256 not in self._copies:
            exceeds_total = self._copied_bytes + file.size > MAX_COPIED_TOTAL_BYTES
            if file.is_lfs and (file.size > MAX_COPIED_FILE_BYTES or exceeds_total):
                return file
            copy_path = shutil.copyfile(file.path, self._copy_directory / file.sha256)
            if not file.is_available:  # It changed after it was hashed.
                return file
            self._copies[file.sha256] = copy_path
            self._copied_bytes += file.size
        return replace(file, content_path=self._copies[file.sha256])


def list_repos(root: Path) -> list[Repo]:
    names = (path.relative_to(root).parts for path in root.glob("*/*/"))
    return [repo for account, name in names if (repo := find_repo(root, account, name))]


def find_repo(root: Path, account: str, name: str) -> Repo | None:
    """Find a repo by its id, ignoring case if there is no exact match."""
    try:
        validate_repo_id(f"{account}/{name}")
    except HFValidationError:
        return None
    if (root / account / name).is_dir():
        return Repo(f"{account}/{name}", root / account / name)
    repo_id = f"{account}/{name}".lower()
    pattern = re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", f"{repo_id}/")
    directory = min(root.glob(pattern), default=None)
    return Repo(directory.relative_to(root).as_posix(), directory) if directory else None


def list_misnamed_directories(root: Path) -> list[Path]:
    """List the directories at the depth of a repo whose names are not valid Hub ids."""
    served_directories = {repo.directory for repo in list_repos(root)}
    return sorted(set(root.glob("[!.]*/[!.]*/")) - served_directories)


def _read_metadata(path: Path) -> RepoFile:
    status = path.stat()
    return _hash_file(path, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=2**18)
def _hash_file(path: Path, size: int, changed_ns: int) -> RepoFile:
    """Hash `path`. `changed_ns` only invalidates the cache."""
    return RepoFile(path, size, compute_sha256(path), path)


def _compute_sha1(data: bytes) -> str:
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()
