"""The faults that are found while a user's data is read."""

from dataclasses import dataclass, field

from fedbloom.errors import DataError

MAX_BYTES = 2**30
_SHOWN = 10
_ENOUGH = 1000


@dataclass
class Problems:
    """Collects faults, so that several are reported at a time."""

    found: list[str] = field(default_factory=list)
    ignored: bool = False

    def add(self, where: str, cause: str) -> None:
        if self.ignored:
            return
        self.found.append(f"{where}: {cause}")
        if len(self.found) >= _ENOUGH:
            self.stop()

    def stop(self) -> None:
        """Raise what has been found, if anything."""
        count, shown = len(self.found), self.found[:_SHOWN]
        if count == 1:
            raise DataError(shown[0])
        if count:
            rest = [f"and {count - _SHOWN}{'+' * (count >= _ENOUGH)} more"] * (count > _SHOWN)
            raise DataError("\n  ".join(["The data has these problems:", *shown, *rest]))


def check_size(source: object, size: int, unpacked: bool = False) -> None:
    if size > MAX_BYTES:
        has = "unpacks to" if unpacked else "has"
        raise DataError(f"{source} {has} {size:,} bytes; the limit for one file is {MAX_BYTES:,}.")
