"""The current state of a suspect file on its host: its repo, history, content and card."""

import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from registry.candidates import ArtifactHashes, Location
from registry.works import Work
from scanner.evidence.claim import Availability, Credit
from scanner.sources.interface import MissingFileError, ModelSource, Ref, SourceError

MAX_REFS = 200
MAX_CARD_BYTES = 2**20
_MAX_EXCERPTS = 5
_MAX_EXCERPT_LENGTH = 300
_FRONT_MATTER = re.compile(r"\s{0,99}---[ \r]*\n(.{0,65536}?)\n---", re.DOTALL)
_URL = re.compile(r"https?://(?:www\.)?(?P<host>[^/?#]*)(?P<path>[^?#]*)")
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff\uac00-\ud7af\uff66-\uff9f"
"""Thai, Lao, Burmese, Khmer, Chinese, Japanese and Korean, where no space delimits a name."""
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0980-\u0dff])"
"""A letter, digit or combining mark of any other script."""


@dataclass(frozen=True)
class Publication:
    location: Location
    """The location to cite, under the repo's current name."""
    availability: Availability
    reason: str | None = None
    """Why `availability` is not `current`."""


def find_publication(
    source: ModelSource, location: Location, hashes: ArtifactHashes
) -> Publication:
    """Determine whether the repo of `location` still publishes the weights in `hashes`.

    The head of the main branch is cited if it has the same weights and config at that path, since
    an uploader can squash earlier commits. Otherwise only the scanned commit matches `hashes`.
    """
    try:
        repo = source.read_repo(location.repo)
        location = replace(location, repo=repo.id)
        if repo.disabled:
            return Publication(location, "unconfirmed", "the repo is disabled")
        head = replace(location, commit=repo.sha or location.commit)
        with tempfile.TemporaryDirectory(prefix="loraguard-") as directory:
            is_head = repo.sha == location.commit
            head_hashes = hashes if is_head else fetch_hashes(source, head, Path(directory))
        if head_hashes == hashes:
            return Publication(head, "current")
        if not find_ref(source, location):
            reason = "the main branch has changed it or its config, and its commit is in no branch"
            return Publication(location, "unconfirmed", reason)
        # The weights may have a new config, or a new path.
        if (head_hashes and head_hashes.weights_sha256 == hashes.weights_sha256) or any(
            remote.weights.sha256 == hashes.weights_sha256
            for remote in source.list_files(repo.id).values()
        ):
            return Publication(location, "current")
        reason = "its path on the main branch no longer holds the file, but an earlier commit does"
        return Publication(location, "replaced", reason)
    except SourceError as error:
        return Publication(location, "unconfirmed", str(error))


def fetch_hashes(
    source: ModelSource, location: Location, directory: Path, *, download: bool = False
) -> ArtifactHashes | None:
    """Return the hashes of the files at `location`, or None if the commit has no such file.

    The files are saved in `directory` if `download` is set, or if the host reports no SHA-256.
    """
    (remote,) = source.resolve_adapters([location])
    if remote is None:
        return None
    if download or not remote.weights.sha256 or remote.has_oversized_config:
        return source.download_adapter(remote, directory)
    return ArtifactHashes.from_config(remote.weights.sha256, source.read_config(remote))


def find_ref(source: ModelSource, location: Location) -> Ref | None:
    """Return a branch or tag that has the commit of `location` in its history."""
    refs = source.list_refs(location.repo)
    for ref in _select_refs(refs.branches + refs.tags, location.commit):
        if ref.target_commit == location.commit or location.commit in source.list_commit_ids(
            location.repo, ref.target_commit
        ):
            return ref
    if len(refs.branches + refs.tags) > MAX_REFS:
        raise SourceError(f"the repo has more than {MAX_REFS} branches and tags to search")
    return None


def find_pull_request(source: ModelSource, location: Location) -> Ref | None:
    """Return a pull request that added the commit, which must be in no branch or tag.

    A pull request from before a squash still descends from the branch's former commits. It has no
    commit in common with a current branch, so only its head can be attributed to it.
    """
    refs = source.list_refs(location.repo, include_pull_requests=True)
    for pull_request in _select_refs(refs.pull_requests, location.commit):
        if pull_request.target_commit == location.commit:
            return pull_request
        history = set(source.list_commit_ids(location.repo, pull_request.target_commit))
        if location.commit in history and any(
            history.intersection(source.list_commit_ids(location.repo, branch.target_commit))
            for branch in refs.branches[:MAX_REFS]
        ):
            return pull_request
    return None


def _select_refs(refs: list[Ref], commit: str) -> list[Ref]:
    """Select up to MAX_REFS of `refs`, starting with those that point at `commit`."""
    return sorted(refs, key=lambda ref: ref.target_commit != commit)[:MAX_REFS]


def read_credit(
    source: ModelSource, location: Location, work: Work, owner: str, *, whole_words: bool = True
) -> Credit | None:
    """Parse the card at `location`. Return None on a read failure, since it may give credit."""
    try:
        content = source.read_file(location, "README.md", MAX_CARD_BYTES)
    except MissingFileError:
        return Credit(has_card=False, whole_words=whole_words)
    except SourceError:
        return None
    card = content.decode("utf-8-sig", errors="replace")
    return parse_credit(card, work, owner, whole_words=whole_words)


def parse_credit(card: str, work: Work, owner: str, *, whole_words: bool = True) -> Credit:
    """Parse `card`. Without `whole_words`, search it as bundles before version 3 did."""
    front_matter = _parse_front_matter(card)
    create_patterns = _create_word_patterns if whole_words else _create_substring_patterns
    pattern = re.compile("|".join(create_patterns(work, owner)) or "(?!)", re.IGNORECASE)
    mentions = [
        line[max(0, match.start() - _MAX_EXCERPT_LENGTH // 2) :].strip()
        for line in card.splitlines()
        if (match := pattern.search(line))
    ]
    return Credit(
        has_card=True,
        license=", ".join(_extract_strings(front_matter.get("license"))) or None,
        base_models=_extract_strings(front_matter.get("base_model")),
        mentions=_extract_strings(mentions),
        whole_words=whole_words,
    )


def _create_word_patterns(work: Work, owner: str) -> list[str]:
    patterns = [_delimit_name(name, "_") for name in (work.title, owner) if name.strip()]
    if url := _URL.match(work.url):
        path = url["path"].strip("/")
        # ACCOUNT/REPO identifies a work, whereas a single path segment may be any common word.
        if work_identifier := path if "/" in path else f"{url['host']}/{path}".strip("/"):
            patterns.append(_delimit_name(work_identifier, "[-_.]"))
    return patterns


def _delimit_name(name: str, separator_pattern: str) -> str:
    """Match `name` unless a letter extends it, directly or through `separator_pattern`."""
    words = name.split()
    pattern = r"\s+".join(map(re.escape, words))
    if re.match(_LETTER, words[0][0]):
        pattern = f"(?<!{_LETTER})(?<!{_LETTER}{separator_pattern}){pattern}"
    if re.match(_LETTER, words[-1][-1]):
        pattern = f"{pattern}(?!{separator_pattern}?{_LETTER})"
    return pattern


def _create_substring_patterns(work: Work, owner: str) -> list[str]:
    url = _URL.match(work.url)
    work_identifier = (url and url["path"].strip("/")) or work.url
    return [re.escape(name) for name in (work.title, work_identifier, owner) if name]


def _parse_front_matter(card: str) -> dict[str, object]:
    match = _FRONT_MATTER.match(card)
    try:
        # BaseLoader creates only strings, lists and dicts, and expands no merge keys.
        fields = yaml.load(match[1] if match else "", yaml.BaseLoader)  # noqa: S506
    except Exception:  # PyYAML also propagates the errors of `chr` and `int`, and RecursionError.
        return {}
    return fields if isinstance(fields, dict) else {}


def _extract_strings(value: object) -> tuple[str, ...]:
    """Return the first strings in `value`, truncated and without lone surrogates."""
    items = value if isinstance(value, list) else [value]
    strings = [item[:_MAX_EXCERPT_LENGTH] for item in items if isinstance(item, str)]
    return tuple(string.encode(errors="replace").decode() for string in strings[:_MAX_EXCERPTS])
