"""The outcome of a comparison: a list of checks, in the order that they ran."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Check:
    name: str  # the place: a submodule, a parameter, a step
    error: float
    tolerance: float
    what: str = ""  # what was compared there, such as "output" or "gradient"
    cause: str | None = None  # only ever a cause that was tried and removed the difference
    detail: str = ""  # a sentence for the reader

    @property
    def ok(self) -> bool:
        return bool(self.error <= self.tolerance)  # False for NaN

    @property
    def verdict(self) -> str:
        return "ok" if self.ok else "DIFFERS"

    def to_dict(self) -> dict[str, Any]:
        """Fields that are valid JSON, which has no infinity: such an error is None."""
        return {
            "name": self.name,
            "what": self.what,
            "error": float(self.error) if math.isfinite(self.error) else None,
            "tolerance": self.tolerance,
            "ok": self.ok,
            "cause": self.cause,
            "detail": self.detail,
        }


@dataclass(frozen=True, repr=False)
class Report:
    checks: Sequence[Check]
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()  # the notes that the summary and `assert_ok` repeat

    @property
    def first_difference(self) -> Check | None:
        return next((check for check in self.checks if not check.ok), None)

    @property
    def ok(self) -> bool:
        """Whether something was checked, and all of it agreed."""
        return bool(self.checks) and self.first_difference is None

    def assert_ok(self) -> None:
        """Raise an AssertionError that names the first difference, if there is one."""
        __tracebackhide__ = True  # pytest then points at the caller's line
        if not self.ok:
            raise AssertionError(f"{self.summary()}\n\n{self.table()}")
        for text in self.warnings:
            warnings.warn(f"Not all was compared. {text}", stacklevel=2)

    def summary(self) -> str:
        first = self.first_difference
        if first is None:
            result = f"All {len(self.checks)} checks agree." if self.ok else "Nothing was compared."
            return "\n".join([result, *self.warnings])
        place = f"{first.name} ({first.what})" if first.what else first.name
        lines = [
            f"First difference: {place}, error {first.error:.1e}, tolerance {first.tolerance:.0e}.",
            first.detail,
            f"Cause: {first.cause}" if first.cause else "",
            *self.warnings,
        ]
        return "\n".join(filter(None, lines))

    def table(self) -> str:
        rows = [("place", "what", "error", "tolerance", "verdict")]
        rows += [
            (check.name, check.what, f"{check.error:.1e}", f"{check.tolerance:.0e}", check.verdict)
            for check in self.checks
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def to_dict(self) -> dict[str, Any]:
        first = self.first_difference
        return {
            "ok": self.ok,
            "first_difference": first.to_dict() if first else None,
            "checks": [check.to_dict() for check in self.checks],
            "notes": list(self.notes),
            "warnings": list(self.warnings),
            "summary": self.summary(),
        }

    def __bool__(self) -> bool:
        # Otherwise `assert compare_modules(...)` could never fail.
        return self.ok

    def __repr__(self) -> str:
        notes = [note for note in self.notes if note not in self.warnings]
        return "\n".join([self.table(), "", *notes, self.summary()])
