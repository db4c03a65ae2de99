"""The group of processes that run one command, in its form for a process that runs alone."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from kjbert.errors import InputError
from kjbert.runtime.planning.machine import ALONE
from kjbert.runtime.signals import Response, Stop

if TYPE_CHECKING:  # --help must not wait for NumPy
    import numpy as np


class ProcessGroup:
    """A group of one. `MpiGroup` is the group of several ranks.

    All ranks must call the same methods in the same order, on their main threads.
    """

    size, rank, process_counts = 1, 0, ALONE
    sent_bytes = 0  # of arrays so far, where a sum counts as its array's size

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, which writes the results and the log."""
        return self.rank == 0

    def stop(self, response: Response, command: bool = True) -> AbstractContextManager[Stop]:
        """Return the handler of stop signals. Among several ranks, one's signal stops all."""
        return Stop(response, command)

    def divide_cpus(self, least: int = 0) -> None:
        """Pin ranks that share CPUs to a part each, unless a part would have under `least`."""

    def exchange(self, value: Any) -> list[Any]:
        """Return every rank's value, in the order of the ranks. Values travel as JSON.

        It returns on all ranks or on none, so ranks that stop do so between the same two calls.
        """
        return [value]

    def sum(self, array: "np.ndarray") -> "np.ndarray":
        """Sum a contiguous array over the ranks, in place, and return it.

        An `exchange` must come first, with no check for a signal in between.
        """
        return array

    def send(self, rank: int, arrays: Mapping[str, "np.ndarray"]) -> None:
        """Send numeric arrays to a rank that calls `receive`. Each rank may have its own thread."""
        raise ValueError(f"There is no rank {rank}.")

    def receive(self, rank: int) -> dict[str, "np.ndarray"]:
        """Return the arrays of that rank's next `send`."""
        raise ValueError(f"There is no rank {rank}.")

    def arrays_from_leader(self, arrays: Mapping[str, "np.ndarray"]) -> dict[str, "np.ndarray"]:
        """Return rank 0's arrays on every rank."""
        return dict(arrays)

    def from_leader(self, value: Any) -> Any:
        """Return rank 0's value on every rank."""
        return self.exchange(value if self.leads else None)[0]

    def devices(self, local: int) -> tuple[int, slice]:
        """Return the number of all ranks' devices, and which of them are this one's `local`."""
        counts = self.exchange(local)
        first = sum(counts[: self.rank])
        return sum(counts), slice(first, first + local)

    def check_same(self, values: Mapping[str, str], quote: bool = True) -> None:
        """Refuse ranks whose named `values` differ. With `quote`, the message shows the values."""
        first, *others = self.exchange(values)
        for rank, other in enumerate(others, 1):
            differences = [
                f"{name} is {other.get(name) or 'not set'}, not {first.get(name) or 'not set'}"
                if quote
                else f"{name} is not the same"
                for name in first | other
                if other.get(name) != first.get(name)
            ]
            if differences:
                raise InputError(
                    f"Rank {rank} has another job than rank 0: {'; '.join(differences)}. "
                    "Give every rank the same flags and files."
                )
