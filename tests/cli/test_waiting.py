import os
import pty
import sys

from common.runtime import waiting
from support import start, wait_until


def test_long_work_gives_lines_in_a_log_and_short_work_none(monkeypatch, caplog):
    caplog.set_level("INFO", "common")
    monkeypatch.setattr(waiting, "_display", waiting._Display())
    assert list(waiting.counted("abc", "spelling")) == ["a", "b", "c"] and not caplog.text
    for name in ("_QUIET_SECONDS", "_SECONDS_A_LINE", "_SECONDS_A_LOOK"):
        monkeypatch.setattr(waiting, name, 0.01)
    with waiting.working("waiting for a lock"):
        wait_until(lambda: "waiting for a lock: 00:0" in caplog.text)
        for item in waiting.counted(range(2000), "reading", 2000):
            if item == 1200:
                wait_until(lambda: "reading: 1,200 of 2,000 rows after" in caplog.text)


SLOW = """
import time
from common.runtime import logs, waiting
logs.start("recipes", is_main=True)
waiting._QUIET_SECONDS = 0
with waiting.working("reading", 4, "files") as work:
    work.done = 2
    while waiting._display._bar is None:
        time.sleep(0.01)
"""


def test_a_terminal_gets_a_bar_and_no_lines():
    ours, theirs = pty.openpty()
    assert start(sys.executable, "-c", SLOW, stdout=theirs).wait(60) == 0
    shown = os.read(ours, 9999).decode()
    os.close(ours), os.close(theirs)
    assert "reading: 2 of 4 files after 00:0" in shown and "|" in shown and "\n" not in shown
