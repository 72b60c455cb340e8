"""Where a loader or sampler stands. It is the same on every rank, so a state loads on any world size."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from .checks import check_whole
from .drawing import Identity

_FORMAT = 1
# This is a position past the end of any epoch.
_EVERYTHING = 2**62


class Resumable(ABC):
    """The epoch and the position in it, with `set_epoch`, `state_dict` and `load_state_dict`.

    A "pass" is one `for` loop over the loader or sampler. A finished pass advances `epoch`. A pass after an
    abandoned one starts where that one began, so a look at the first batch costs no data.
    """

    passes_epochs_on = True
    """Tells `set_epoch` not to look inside."""

    epoch = 0
    """The epoch of the current or next pass, counted from 0."""
    _pass_start = 0
    """Where the next pass begins: 0, unless a state was loaded."""
    _consumed = 0
    """How much of the epoch has been handed out on all ranks together, in steps or in rows."""
    _finished_before_load: int | None = None
    """A state saved at an epoch's last batch may name the next epoch already. If the resumed loop then sets
    this one, which has ended, it must get an empty pass and not the whole epoch again."""

    @property
    @abstractmethod
    def identity(self) -> Identity:
        """All that decides the order, as plain values. A state loads only where they are the same."""

    def set_epoch(self, epoch: int) -> None:
        """Makes `epoch` the next pass's. Calling it is optional, since a finished pass advances the epoch.

        Setting the current epoch keeps a loaded position, since loops do that right after a resume.
        """
        check_whole(0, epoch=epoch)
        if epoch == self._finished_before_load:
            self._move_to(int(epoch), _EVERYTHING)
        elif epoch != self.epoch:
            self._move_to(int(epoch))

    def _move_to(self, epoch: int, consumed: int = 0) -> None:
        self.epoch, self._pass_start, self._consumed = epoch, consumed, consumed
        self._finished_before_load = None

    def state_dict(self) -> dict[str, Any]:
        """The position after what has been handed out so far, in plain values."""
        return self._state(self.epoch, self._consumed)

    def _state(self, epoch: int, consumed: int) -> dict[str, Any]:
        return {"format": _FORMAT, "epoch": epoch, "consumed": consumed, "plan": dict(self.identity)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes to the position in a `state_dict()` from any world size. The next pass starts there.

        Raises:
            ValueError: The state is from other data or settings. The message names what differs.
        """
        if state.get("format") != _FORMAT or not {"epoch", "consumed", "plan"} <= state.keys():
            raise ValueError(f"this is not a loader's or sampler's state of format {_FORMAT}")
        now = self.identity
        if state["plan"].keys() - now.keys() or state["plan"].get("unit") != now.get("unit"):
            raise ValueError(f"the state is not from a {type(self).__name__}")
        if changes := [
            f"{name} was {old}, is {now[name]}" for name, old in state["plan"].items() if old != now[name]
        ]:
            raise ValueError(f"the state is from other data or settings: {'; '.join(changes)}")
        check_whole(0, epoch=state["epoch"], consumed=state["consumed"])
        self._move_to(state["epoch"], state["consumed"])
        self._finished_before_load = None if state["consumed"] else state["epoch"] - 1
