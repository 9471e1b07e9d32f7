"""The steps of a verification, and the conclusion that follows from them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from scanner.evidence.claim import Claim
from scanner.evidence.errors import FalseClaimError
from scanner.schemas import JsonObject
from watermarking.errors import LoraGuardError
from watermarking.results.trials import Operation

StepState = Literal["ok", "skipped", "weak", "unchecked", "false"]
Conclusion = Literal["conclusive", "not_conclusive", "could_not_check", "false"]


class Step(NamedTuple):
    name: str
    state: StepState
    detail: str


@dataclass
class VerificationReport:
    """The state of each step. `log10_p` and `operation` are measured, and not the bundle's."""

    claim: Claim | None = None
    steps: list[Step] = field(default_factory=list)
    log10_p: float | None = None
    operation: Operation | None = None

    @property
    def conclusion(self) -> Conclusion:
        states = {step.state for step in self.steps}
        if "false" in states:
            return "false"
        if "unchecked" in states or self.log10_p is None:
            return "could_not_check"
        return "not_conclusive" if "weak" in states else "conclusive"

    @property
    def subject(self) -> JsonObject:
        """The claimant and the suspect that the bundle names."""
        claim = self.claim
        return {
            "claimant": claim and claim.claimant.name,
            "public_key": claim and claim.claimant.public_key,
            "hub": claim and claim.suspect.hub,
            "repo": claim and claim.suspect.repo,
            "commit": claim and claim.suspect.commit,
            "path": claim and claim.suspect.path,
        }

    def serialize(self) -> JsonObject:
        """Build the output of `check --json`."""
        return {
            "result": self.conclusion,
            "log10_p": self.log10_p,
            "operation": self.operation,
            **self.subject,
            "steps": [
                {"name": step.name, "state": step.state, "detail": step.detail}
                for step in self.steps
            ],
            "unverified": self.list_unverified(),
        }

    def add_step(self, name: str, state: StepState, detail: str) -> None:
        self.steps.append(Step(name, state, detail))

    @contextmanager
    def run_step(self, name: str, on_error: StepState = "unchecked") -> Iterator[None]:
        """Record an error in the block as the step `name`, so that the other steps still run."""
        try:
            yield
        except LoraGuardError as error:
            state = "false" if isinstance(error, FalseClaimError) else on_error
            self.add_step(name, state, str(error))

    def list_unverified(self) -> list[str]:
        """List the statements that no step can verify, and those whose step did not pass."""
        if (claim := self.claim) is None:
            return []
        passed_steps = {step.name for step in self.steps if step.state == "ok"}
        packet = claim.disclosed_packet.packet
        statements = [
            "the claimant's name, the work's details, and that the marked adapter is theirs",
            "the release number, and every date except that of a trusted timestamp",
            "that the packet was secret when the file was first seen",
            "whether the file was online when the report was made",
            "which other keys match the file",
        ]
        if claim.suspect.skip_message or claim.suspect.ignored_tensor_count:
            statements.append("the notes on tensors that were not tested")
        if packet.trigger_part or (packet.tag and packet.tag.base):
            statements.append("the base model's name and revision")
        if "Location" not in passed_steps:
            statements.append("the Hub, repo, commit and path")
        if "Card" not in passed_steps:
            statements.append("what the model card says")
        if claim.tag and "Tag" not in passed_steps:
            statements.append("the tag's result")
        if claim.triggers and "Triggers" not in passed_steps:
            statements.append("the triggers' p-value, operation, prompts and outputs")
        return statements
