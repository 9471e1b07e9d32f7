"""The evidence page, which is rendered from the bundle alone."""

import math
from statistics import median_high

from scanner.evidence.claim import Claim
from scanner.evidence.results import WITHHELD
from scanner.rendering import render_template
from watermarking.keys import protocol
from watermarking.results.verdicts import CONCLUSIVE_LOG10_P

PAGE_FILE = "index.html"
NOTICE_FILES = ("notice-dmca.txt", "notice-dsa.txt")
SUSPECT_DIRECTORY = "suspect"

_CONCLUSIVE_Z = math.sqrt(2 * math.log(10**-CONCLUSIVE_LOG10_P * protocol.MAX_TRIALS))


def render_page(claim: Claim) -> str:
    """Render the self-contained HTML page that explains `claim` to a moderator."""
    return render_template(
        "evidence/page.html",
        claim=claim,
        compute_median=median_high,
        CONCLUSIVE_Z=_CONCLUSIVE_Z,
        WITHHELD=WITHHELD,
    )


def render_notices(claim: Claim) -> dict[str, str]:
    """Render each notice by file name, or none if `claim` does not support one."""
    names = NOTICE_FILES if claim.supports_notice else ()
    return {name: render_template(f"notices/{name}", claim=claim) for name in names}
