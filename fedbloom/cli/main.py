"""Runs a command, and turns failures into one line and an exit status."""

import atexit
import gc
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from types import FrameType


def main(argv: Sequence[str] | None = None) -> None:
    if argv is None:  # the process is ours
        # The libraries make millions of objects. Passes over them took a third of a short run.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, _interrupt)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
    from fedbloom.cli.commands import parser
    from fedbloom.errors import FedbloomError, SettingsError, one_line

    args = None
    try:
        args = parser().parse_args(argv)
        args.command(args)
        print(end="", flush=True)
    except KeyboardInterrupt as stop:
        _leave("Interrupted.", stop, 130)
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (FedbloomError, OSError, UnicodeError) as error:
        if getattr(args, "debug", False):
            raise
        text = str(error) if isinstance(error, FedbloomError) else one_line(error)
        _leave(f"Error: {text}", error, 2 if isinstance(error, SettingsError) else 1)


def _interrupt(_: int, frame: FrameType | None) -> None:
    """A library that is interrupted while it loads may crash, or go on as if it was not."""
    if any("importlib" in f.f_code.co_filename for f, _ in traceback.walk_stack(frame)):
        os.write(2, b"Interrupted.\n")
        os._exit(130)  # as after a kill, a run can be resumed
    raise KeyboardInterrupt


def _leave(text: str, cause: BaseException, status: int) -> None:
    print(text, *getattr(cause, "__notes__", ()), sep="\n", file=sys.stderr)
    sys.exit(status)
