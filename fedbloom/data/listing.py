"""A user's data as it is read from any source, and the faults found on the way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import IO, TypeVar

from fedbloom.core.wire import Vector
from fedbloom.errors import DataError

T = TypeVar("T")
_SHOWN = 10
_ENOUGH = 1000


@dataclass
class Problems:
    """Collects faults, so that several are reported at a time."""

    found: list[str] = field(default_factory=list)

    def add(self, where: str, cause: str) -> None:
        self.found.append(f"{where}: {cause}")
        if len(self.found) >= _ENOUGH:
            self.stop()

    def reading(self, listing: "Listing", index: int, read: Callable[[IO[bytes]], T]) -> T | None:
        """Apply `read` to one of the listing's images, and note it if that fails."""
        assert isinstance(listing.inputs, Images)
        try:
            with listing.inputs.open(index) as file:
                return read(file)
        except Exception as error:  # noqa: BLE001 - decoders fail in many ways
            place, name = listing.places[index], listing.inputs.names[index]
            image = "the image" if name == place else f"the image {name!r}"
            self.add(place, f"{image} cannot be read: {getattr(error, 'strerror', None) or error}.")
            return None

    def stop(self) -> None:
        """Raise what has been found, if anything."""
        count, shown = len(self.found), self.found[:_SHOWN]
        if count == 1:
            raise DataError(shown[0])
        if count:
            rest = [f"and {count - _SHOWN}{'+' * (count >= _ENOUGH)} more"] * (count > _SHOWN)
            raise DataError("\n  ".join(["The data has these problems:", *shown, *rest]))


@dataclass(frozen=True)
class Images:
    """Image files that have not been decoded yet."""

    names: Sequence[str]
    open: Callable[[int], IO[bytes]]
    stamp: str  # changes when any of them does


@dataclass(frozen=True)
class Listing:
    source: str
    places: Sequence[str]  # where each example stands, for messages
    labels: Sequence[str]
    inputs: "Images | Vector"
    features: tuple[str, ...] = ()
    owners: Sequence[str] | None = None
