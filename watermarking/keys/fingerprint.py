"""The stored summary of an adapter that was published unmarked. Imports no torch."""

import base64
from functools import cached_property
from typing import Literal, Self

from pydantic import AwareDatetime, Field, model_validator

from watermarking.keys.derivation import compute_digest
from watermarking.records import Float16Array, Hex32, Layout, Record

SKETCH_WIDTH = 32


class Fingerprint(Record):
    """Sketches of an adapter's updates. They contain no secret, and can give only a lead."""

    format: Literal["loraguard-fingerprint"] = "loraguard-fingerprint"
    version: Literal[1] = 1
    name: str
    owner: str
    """Part of its id, so that one claim to a file does not block another."""
    weights_sha256: Hex32
    created_at: AwareDatetime
    """When the owner published the adapter, or else when they registered it."""
    modules: Layout = Field(fail_fast=True)
    sketches: tuple[str, ...] = Field(min_length=1, repr=False, fail_fast=True)
    """The adapter's, then each declared parent's: float16 [modules, SKETCH_WIDTH²], in base64."""

    @property
    def id(self) -> str:
        return compute_digest("fingerprint-id", [self.owner, self.weights_sha256])[:32]

    @cached_property
    def commitment(self) -> str:
        return compute_digest("fingerprint", [self.owner, self.weights_sha256, self.sketches[1:]])

    def decode_sketches(self) -> Float16Array:
        """Decode the sketches to shape [1 + parents, modules, SKETCH_WIDTH²]."""
        import numpy as np

        data = b"".join(map(base64.b64decode, self.sketches))
        return np.frombuffer(data, "<f2").reshape(len(self.sketches), -1, SKETCH_WIDTH**2)

    @model_validator(mode="after")
    def _validate_sketches(self) -> Self:
        # An untrusted fingerprint is tested in the same pass as other owners' keys.
        import numpy as np

        arrays = self.decode_sketches()
        if arrays.shape[1] != len(self.modules) or not np.isfinite(arrays).all():
            raise ValueError("the sketches do not fit the modules")
        return self
