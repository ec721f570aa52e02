"""The `dcgm` receiver.

`reader` and `connection` run in a child process. `engine` and `exporter` are the two ways in, and
both give the `Survey` that `receiver` turns into points and events.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .receiver import DcgmReceiver

__all__ = ["DcgmReceiver"]


def __getattr__(name: str) -> object:
    # The child imports this package too, and must not load the agent with it.
    if name == "DcgmReceiver":
        from .receiver import DcgmReceiver

        return DcgmReceiver
    raise AttributeError(name)
