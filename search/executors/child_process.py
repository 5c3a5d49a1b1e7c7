"""The parent-child protocol: pickled messages over the child's standard input and output.

Children are plain subprocesses, because `multiprocessing` would rerun the caller's script in each.
"""

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from io import BufferedReader
from queue import SimpleQueue
from typing import IO, Any, Self, cast


class Connection:
    """One end of the pipes between a parent and a child process.

    The parent gets its end from `launch_child`, and the child from `connect_to_parent`. A message
    is any picklable value except None.
    """

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader, self._writer = cast(BufferedReader, reader), writer

    @classmethod
    def launch_child(
        cls, module: str, *arguments: str, env: Mapping[str, str], stderr: IO | int | None = None
    ) -> tuple[subprocess.Popen[bytes], Self]:
        """Start a child process that calls `module.serve()`.

        Args:
            module: Absolute module name.
            *arguments: The child's `sys.argv[1:]`. Other users can read a command line, so pass
                secrets as messages instead.
            env: The child's complete environment.
            stderr: Destination of all that the child prints, as in `subprocess.Popen`.

        Returns:
            The process, and the parent's end of the connection.
        """
        python, pipe = sys.executable, subprocess.PIPE
        if sys.platform == "win32":  # a venv's launcher would hide the child's PID and CPU time
            python, env = sys._base_executable, {**env, "__PYVENV_LAUNCHER__": python}
        command = [python, "-P", "-c", f"from {module} import serve; serve()", *arguments]
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=stderr, env=env)
        return process, cls(cast(IO[bytes], process.stdout), cast(IO[bytes], process.stdin))

    @classmethod
    def connect_to_parent(cls) -> Self:
        """In the child, claim the standard pipes and ignore SIGINT, which the parent handles."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        connection = cls(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
        # Libraries must not print into the output pipe or, on Windows, block on the input pipe.
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        return connection

    def send(self, message: object) -> None:
        """Send `message`. If the peer has exited, it is dropped, and `receive` reports the exit."""
        with suppress(OSError, ValueError):
            self._writer.write(pickle.dumps(message))
            self._writer.flush()

    def receive(self) -> Any:
        """Block for the next message. Return None at end of file or if a stack dump follows."""
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            if self._reader.peek(1).startswith(pickle.PROTO):
                return pickle.load(self._reader)
        return None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.receive, None)

    def close_output(self) -> None:
        """Signal end of file to the peer."""
        with suppress(OSError):
            self._writer.close()

    def listen_to_parent(self, before_exit: Callable[[], object] | None = None) -> SimpleQueue[Any]:
        """In the child, receive on a thread that exits the process when the parent's end closes.

        Args:
            before_exit: Called on that thread just before the exit.

        Returns:
            The queue of received messages.
        """
        messages = SimpleQueue()

        def receive_then_exit() -> None:
            for message in self:
                messages.put(message)
            if before_exit:
                before_exit()
            os._exit(0)

        threading.Thread(target=receive_then_exit, daemon=True).start()
        return messages

    def enable_stack_dumps(self) -> None:
        """In the child, on a crash or SIGUSR1, write all stacks to the parent as text and exit.

        Does nothing on Windows, where faulthandler also reports exceptions that a library handles.
        """
        if sys.platform != "win32":
            faulthandler.enable(self._writer)
            faulthandler.register(signal.SIGUSR1, self._writer, chain=True)

    def read_stack_dump(self) -> str:
        """Return the text that follows the last message, blocking until the child exits."""
        return self._reader.read().decode(errors="replace")
