"""Distinguishing local paths from Hub ids, for base models and for suspects."""

import re
from pathlib import Path

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def is_local_path(name: str, revision: str | None = None) -> bool:
    """Return whether `name` is certainly a path. A relative name with a `revision` is a Hub id."""
    return Path(name).is_absolute() or (revision is None and Path(name).is_dir())


def is_hub_id(name: str) -> bool:
    """Return whether `name` is certainly a Hub id, of the form `account/repo`.

    A name whose parent directory exists may be a mistyped path, which is not sent to the Hub.
    """
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).parent.exists()
