"""The public description of a mark: every input of its probes except the seed."""

from pathlib import PurePosixPath
from typing import Literal

from pydantic import Field

from watermarking.keys.derivation import compute_digest
from watermarking.module_names import find_shared_modules
from watermarking.records import Hex32, Layout, Record

CHECKPOINT_STEM = "checkpoint"
"""With its suffix, the entry in `files` of a base that is one file, so renaming it is harmless."""


class BaseIdentity(Record):
    """A base model. Its files identify it; the name and revision only locate it."""

    name: str
    revision: str | None
    files: dict[str, Hex32] = Field(fail_fast=True)

    @property
    def fingerprint(self) -> str:
        """The digest of the file hashes."""
        return compute_digest("base", self.files)

    @property
    def is_single_file(self) -> bool:
        """Whether `name` is a checkpoint file, and not a directory or a Hub repo."""
        return [PurePosixPath(name).stem for name in self.files] == [CHECKPOINT_STEM]


class TriggerPart(Record):
    """The inputs that are hashed into the probes, so that none can be chosen after the targets."""

    kind: Literal["text", "image"] = "text"
    base: BaseIdentity
    pool: Hex32
    modules: Layout = Field(fail_fast=True)

    @property
    def binding(self) -> str:
        """The digest of every field, from which the probes are derived."""
        fields = {
            "kind": self.kind,
            "base": self.base.fingerprint,
            "pool": self.pool,
            "modules": self.modules,
        }
        return compute_digest("triggers", fields)

    def fits_layout(self, layout: Layout) -> bool:
        """Return whether an adapter with `layout` has any of the marked modules."""
        return bool(find_shared_modules(self.modules, layout))
