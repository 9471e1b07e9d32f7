"""The first stage: converting a host's listing into candidates."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import structlog

from registry.candidates import Location
from registry.crawls import CrawlPass, SkippedFile, TimeRange
from registry.registry import Registry
from scanner.sources.interface import ListedRepo, ModelSource, SourceError
from watermarking.dialects.filenames import classify_paths
from watermarking.errors import SkipCode, SkipReason, escape_surrogates
from watermarking.records import EPOCH

OVERLAP = timedelta(hours=1)
"""The period that each crawl lists again, for commits that reached the host's index late."""
_INVALID_PATH = SkipReason(SkipCode.UNSUPPORTED, "its path is not valid Unicode")

log = structlog.get_logger()


class CrawledPage(NamedTuple):
    repo_count: int
    skipped_files: list[SkippedFile]
    """Files that were skipped by name, and had not been recorded at their commit before."""


@dataclass(frozen=True)
class Crawler:
    source: ModelSource
    registry: Registry
    skip_models_before: datetime = EPOCH
    """In older repos, files that are named like parts of a full model are skipped unread."""

    def crawl(self, since: datetime, *, recrawl: bool = False) -> Iterator[CrawledPage]:
        """Record the files of every repo modified from `since` on, and yield each committed page.

        `recrawl` ignores the checkpoint, to find repos that became public after their last commit.
        """
        crawls = self.registry.crawls
        hub = self.source.endpoint
        first_cursor = self.source.get_first_page_url()
        if unfinished := crawls.get_unfinished_pass(hub):
            try:
                yield from self._complete_pass(unfinished)
            except SourceError as error:
                if error.status != 400:
                    # An old page that keeps failing must not hide newer repos.
                    cutoff = min(unfinished.newest_modified_at, unfinished.started_at) - OVERLAP
                    head_pass = unfinished._replace(cutoff=cutoff, cursor=first_cursor)
                    yield from self._read_pages(head_pass, save_cursor=False)
                    raise
                crawls.discard_pass(hub)  # The cursor has expired.
            else:
                recrawl &= not (unfinished.is_full_recrawl and unfinished.since <= since)
        covered_range = crawls.get_covered_range(hub)
        cutoff = since
        if covered_range and covered_range.start <= since and not recrawl:
            since, cutoff = covered_range.start, max(since, covered_range.end - OVERLAP)
        new_pass = CrawlPass(since, cutoff, datetime.now(UTC), cutoff, first_cursor)
        yield from self._complete_pass(new_pass)

    def _complete_pass(self, crawl_pass: CrawlPass) -> Iterator[CrawledPage]:
        crawl_pass = yield from self._read_pages(crawl_pass, save_cursor=True)
        # The listing is newest first, so only a complete pass may advance the checkpoint. It uses
        # the host's clock, limited by the local one, since a commit may be dated in the future.
        end = min(crawl_pass.newest_modified_at, crawl_pass.started_at)
        covered_range = self.registry.crawls.get_covered_range(self.source.endpoint)
        if covered_range and covered_range.end >= crawl_pass.cutoff:
            covered_range = TimeRange(
                min(covered_range.start, crawl_pass.since), max(covered_range.end, end)
            )
        else:
            covered_range = TimeRange(crawl_pass.cutoff, end)
        self.registry.crawls.finish_pass(self.source.endpoint, crawl_pass, covered_range)

    def _read_pages(
        self, crawl_pass: CrawlPass, *, save_cursor: bool
    ) -> Generator[CrawledPage, None, CrawlPass]:
        visited_cursors = set()
        while crawl_pass.cursor:
            if crawl_pass.cursor in visited_cursors:
                raise SourceError(f"the listing at {self.source.endpoint} links to itself")
            visited_cursors.add(crawl_pass.cursor)
            page = self.source.read_page(crawl_pass.cursor)
            for message in page.malformed:
                log.warning("listing entry malformed", problem=message)
            cutoff = crawl_pass.cutoff
            repos = [repo for repo in page.repos if not repo.modified or repo.modified >= cutoff]
            modification_times = [repo.modified for repo in repos if repo.modified]
            crawl_pass = crawl_pass._replace(
                newest_modified_at=max([crawl_pass.newest_modified_at, *modification_times]),
                cursor=(page.next_url or "") if len(repos) == len(page.repos) else "",
            )
            locations, skipped_files = self._classify_files(repos)
            creation_times = {repo.id: repo.created for repo in repos if repo.created}
            with self.registry.open_transaction():
                self.registry.candidates.add_locations(locations, creation_times)
                skipped_files = self.registry.skipped.add_listed(skipped_files)
                if save_cursor:
                    self.registry.crawls.save_pass(self.source.endpoint, crawl_pass)
            yield CrawledPage(len(repos), skipped_files)
        return crawl_pass

    def _classify_files(self, repos: list[ListedRepo]) -> tuple[list[Location], list[SkippedFile]]:
        """Return the files to fetch and those to skip, by their names alone."""
        locations, skipped_files = [], []
        for repo in repos:
            if not repo.sha:
                continue
            is_old = bool(repo.modified and repo.modified < self.skip_models_before)
            files = classify_paths(
                repo.paths, skip_likely_models=is_old, include_trainer_state=True
            )
            for path in (*files.candidates, *files.skipped):
                safe_path = escape_surrogates(path)
                location = Location(self.source.endpoint, repo.id, repo.sha, safe_path)
                if reason := files.skipped.get(path):
                    skipped_files.append((location, reason))
                elif safe_path != path:
                    skipped_files.append((location, _INVALID_PATH))
                else:
                    locations.append(location)
        return locations, skipped_files
