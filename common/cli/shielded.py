"""`python -m common.cli.shielded LAUNCHER ...` runs a launcher that stop signals don't reach.

Schedulers signal every process of a job. On a signal, horovodrun kills its ranks after 5 s and torchrun
after 30, which may be in the middle of their save.
"""

import signal
import sys
from importlib.metadata import entry_points
from typing import Any

from common.stopping import STOP_SIGNALS, end_with_parent


def main() -> None:
    end_with_parent()
    set_handler = signal.signal

    def set_other_handlers(number: int, handler: Any) -> Any:
        return signal.SIG_IGN if number in STOP_SIGNALS else set_handler(number, handler)

    # Every process in between inherits this. The ranks set handlers of their own.
    for number in STOP_SIGNALS:
        set_handler(number, signal.SIG_IGN)
    signal.signal = set_other_handlers  # type: ignore[assignment]
    sys.warnoptions.append("ignore:resource_tracker")  # It would report what it tidies up after a kill.
    del sys.argv[0]
    sys.exit(entry_points(group="console_scripts")[sys.argv[0]].load()())


if __name__ == "__main__":
    main()
