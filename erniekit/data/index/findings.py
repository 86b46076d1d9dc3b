"""What a build has to report besides samples, gathered for the manifest."""

from collections import Counter
from typing import Any

from erniekit.data.index.chunks import Chunk
from erniekit.data.index.grouping import Groups
from erniekit.data.index.usual import Usual, in_common
from erniekit.errors import DataError

#: A source with more faulty rows than this, and than good ones, is read no further.
MAX_FAULTS = 100_000
_MAX_UNUSED_FIELDS = 200


class Findings:
    def __init__(self, files: list[str]) -> None:
        self._files = files
        self._records = 0
        self._reasons: Counter[str] = Counter()
        self._unused_fields: Counter[str] = Counter()
        self._columns: set[str] = set()
        self._faults, self._remarks = Groups(), Groups()
        self._usual: Usual = {}

    def add(self, chunk: Chunk, file_number: int) -> None:
        self._records += chunk.records
        self._columns |= chunk.columns
        self._usual = in_common([self._usual, chunk.usual])
        if len(self._unused_fields) < _MAX_UNUSED_FIELDS:
            self._unused_fields += chunk.unused_fields
        for line, text in chunk.remarks:
            # By number, since the same bytes may be moved or renamed after the build.
            self._remarks.add(text, [(str(file_number), line)])
        for line, reason, message in chunk.rejects:
            self._reasons[reason] += 1
            if reason == "faulty":
                self._faults.add(message, [(self._files[file_number], line)])
        if (faults := self._reasons["faulty"]) > max(MAX_FAULTS, self._records // 2):
            raise DataError(
                f"{faults:,} of the first {self._records:,} rows are faulty, which is over the "
                f"limit of {MAX_FAULTS:,}, so the rest is not read:\n  "
                + "\n  ".join(self._faults.lines(5)[:5])
            )

    def described(self) -> dict[str, Any]:
        return {
            "records": self._records,
            "rejects": dict(self._reasons),
            "unused_fields": [n for n, _ in self._unused_fields.most_common(_MAX_UNUSED_FIELDS)],
            "columns": sorted(self._columns),
            "usual": self._usual,
            "remarks": [vars(group) for group in self._remarks],
        }
