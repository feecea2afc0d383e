"""What a search has to remember beside its runs: the measurements, and the time it has used."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from runners.compress.candidates import Candidate, Comparison, Finding, Pace
from utilities.errors import InputError
from utilities.files import write_text

FOLDER = ".searches"  # in the store
EARLIER_RULE = (
    "An earlier prunelab made this search, with a rule whose confidence can be below 95%. To "
    f"search anew, delete the store's folder {FOLDER}."
)


class Ledger(BaseModel):
    model_config = ConfigDict(extra="forbid")

    seconds: float = 0.0  # over all calls
    findings: list[Finding] = []
    pending: Candidate | None = None  # begun, and not measured
    pending_seconds: float = 0.0
    pace: Pace | Literal[False] | None = None  # False if the model cannot be trained
    outcomes: list[bool] = []  # whether each finalist passed, also those whose runs are gone
    written: list[str] = []  # hashes of the files that this search may replace
    tested: dict[str, tuple[Comparison, Comparison]] = {}  # by run: the source's score, and its own
    report: dict[str, Any] | None = None  # once the search has ended

    @classmethod
    def read(cls, path: Path | None) -> Self:
        if path is None or not path.exists():
            return cls()
        try:
            ledger = cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise InputError(
                f"{path} is damaged, or from a later prunelab. Delete it to search anew."
            ) from None
        if ledger.report and "outcomes" not in ledger.model_fields_set:  # it had no finalists
            if ledger.report["max_drop"]:
                ledger.report["notes"].append(EARLIER_RULE)
                for claim in (ledger.report, *ledger.report["candidates"]):
                    claim["is_met"] = False
            ledger.findings = [
                finding.model_copy(update={"has_passed": entry.get("is_winner", False)})
                for finding, entry in zip(ledger.findings, ledger.report["candidates"], strict=True)
            ]
        return ledger

    def write(self, path: Path | None) -> None:
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, self.model_dump_json(indent=2))
