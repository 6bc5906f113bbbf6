"""A full-screen view that gives the terminal back however it ends."""

import os
import re
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console, ScreenContext
from rich.text import Text

from memqos.cli.output import Line

_KEY = re.compile(r"\x1b[\[O][0-9;]*.|.", re.DOTALL)
_NAMED_KEYS = {"A": "up", "B": "down", "5~": "previous", "6~": "next"}
_NAMED_KEYS |= {"H": "home", "1~": "home", "F": "end", "4~": "end"}


class View(Protocol):
    due_at: float | None  # When to refresh, by the monotonic clock. None: never.

    def refresh(self) -> None: ...

    def press(self, key: str) -> None: ...

    def draw(self, width: int, height: int) -> list[Line]: ...


def run_full_screen(view: View) -> None:
    """Until q, Ctrl-C or a signal that ends the process."""
    signals, waker = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(waker)
    for number in (signal.SIGWINCH, signal.SIGTSTP):
        signal.signal(number, lambda *_: None)
    for number in (signal.SIGTERM, signal.SIGQUIT):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A parent may have left it ignored.
    try:
        while True:
            with _taken_over() as screen:
                if not _interact(view, screen, signals):
                    return
            os.kill(os.getpid(), signal.SIGSTOP)
    except KeyboardInterrupt:
        return


@contextmanager
def _taken_over() -> Iterator[ScreenContext]:
    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin, termios.TCSANOW)
        with Console().screen() as screen:
            yield screen
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)


def _interact(view: View, screen: ScreenContext, signals: int) -> bool:
    """True to be suspended, and False to end."""
    keyboard = sys.stdin.fileno()
    while True:
        lines = (Text(text, style or "") for text, style in view.draw(*screen.console.size))
        screen.console.file.write("\x1b[H")
        screen.update(Text("\n", no_wrap=True, overflow="crop").join(lines))
        pause = None if view.due_at is None else max(0, view.due_at - time.monotonic())
        ready, _, _ = select.select([keyboard, signals], [], [], pause)
        if signals in ready and signal.SIGTSTP in os.read(signals, 64):
            return True
        if keyboard in ready:
            typed = os.read(keyboard, 1024) or b"q"  # Nothing to read: the terminal has gone.
            for key in _KEY.findall(typed.decode(errors="ignore")):
                if key in ("q", "Q", "\x04"):
                    return False
                view.press(_NAMED_KEYS.get(key[2:], key))
        if not ready:
            view.refresh()
