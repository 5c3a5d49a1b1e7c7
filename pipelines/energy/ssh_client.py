"""The client side of an ssh target, which uses the system's `ssh` command.

It sends the source of `energy/device/` and `runtimes/`, starts an `Agent`, and calls it with one
line of JSON per request and response. The protocol must stay JSON: unpickling a response would let
a remote device execute code on this machine.
"""

import base64
import json
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...blocks.errors import InputError
from ..runtimes.registry import Runtime, get_file_runtime, list_model_files
from .device.agent import RESPONSE_PREFIX
from .settings import SSH_ADDRESS

# Never prompt, and detect a dead connection within 30 s.
OPTIONS = ["BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=10", "ServerAliveCountMax=3"]
SSH_ERROR_STATUS = 255
CLOSE_TIMEOUT_S = 3

# Unpacks the source into a private directory, which is removed when the connection closes.
LAUNCHER = """
import pathlib, runpy, sys, tempfile
if sys.version_info < (3, 8):
    sys.exit("lpsearch needs Python 3.8 or newer")
with tempfile.TemporaryDirectory(prefix="lpsearch-") as directory:
    for name, source in sources.items():
        path = pathlib.Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source)
    runpy.run_path(directory)
"""
AGENT_MAIN = b"""
import pathlib
from lpsearch_sent.pipelines.energy.device.agent import Agent
Agent(pathlib.Path(__file__).parent).serve_requests()
"""


class ConnectionLostError(InputError):
    """The ssh connection failed or was closed. A retry may succeed."""


def build_ssh_command(target: str) -> list[str]:
    """Return the command that starts Python on the ssh:// URL `target`, to run a line of stdin.

    Raises:
        InputError: The `ssh` command is not installed.
    """
    address = SSH_ADDRESS.fullmatch(target)
    assert address
    if (ssh := shutil.which("ssh")) is None:
        raise InputError(f"--target {target} needs the ssh command. Install the OpenSSH client.")
    command = [ssh, "-T", *(f"-o{option}" for option in OPTIONS)]
    if address["user"]:
        command += ["-l", address["user"]]
    if address["port"]:
        command += ["-p", address["port"]]
    # A remote command starts in the home directory, so "/~/venv/bin/python" needs no expansion.
    python = (address["python"] or "").rstrip("/").replace("/~/", "./", 1) or "python3"
    remote_command = f'{shlex.quote(python)} -c "exec(input())"'
    return [*command, "--", address["host"].strip("[]"), remote_command]


def _build_launch_line() -> str:
    """Return one line of Python that unpacks the device code, in this layout, and starts it."""
    root = Path(__file__).parents[1]
    sources = {
        f"lpsearch_sent/pipelines/{file.relative_to(root).as_posix()}": file.read_bytes()
        for file in [*root.glob("energy/device/**/*.py"), *root.glob("runtimes/*.py")]
    }
    sources["lpsearch_sent/blocks/errors.py"] = b"class InputError(ValueError): pass"
    sources["__main__.py"] = AGENT_MAIN
    return f"exec({LAUNCHER!a}, {{'sources': {sources!a}}})"


def _read_model_files(path: Path) -> dict[str, bytes]:
    if get_file_runtime(path) != Runtime.ONNX_RUNTIME:
        return {file.name: file.read_bytes() for file in list_model_files(path)}
    import onnx

    try:
        model = onnx.load(path, format="protobuf")  # inlines external weight files
    except Exception as error:  # from protobuf, onnx or the file system
        raise InputError(f"Cannot read {path} as ONNX: {error}") from error
    return {"model.onnx": model.SerializeToString()}


class RemoteBenchmarkRunner:
    """A proxy for a `BenchmarkRunner` on an ssh target. It uploads the files that calls refer to.

    Args:
        target: The ssh:// URL.
        arguments: The arguments of the `BenchmarkRunner` constructor.

    Raises:
        ConnectionLostError: From any call, if the connection fails.
        InputError: From any call, if the remote runner raises it or the remote Python exits.
    """

    def __init__(self, target: str, *arguments: str | int) -> None:
        self._target = target
        self._remote_paths: dict[str, str] = {}  # of the uploaded models, by local path
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        command, pipe = build_ssh_command(target), subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._stderr)
        try:
            self._send_line(_build_launch_line())
            self._call_agent("open_runner", *arguments)
        except BaseException:
            self.close()
            raise

    def get_properties(self) -> dict[str, Any]:
        return self._call_agent("get_properties")

    def get_runtime_version(self, name: str) -> str:
        return self._call_agent("get_runtime_version", name)

    def load_third_party(
        self, path: str, spec: dict[str, Any], frame_size: list[int] | None
    ) -> None:
        self._call_agent("load_third_party", self._upload_model(path), spec, frame_size)

    def load_network(self, path: str, name: str) -> None:
        self._call_agent("load_network", self._upload_model(path), name)

    def load_frame(self, path: str, *frame_parameters: int) -> None:
        self._call_agent("load_frame", self._upload_model(path), *frame_parameters)

    def load_end_to_end(self, path: str, name: str, image_paths: list[str]) -> None:
        remote_paths = [
            self._upload_files({"image": Path(image).read_bytes()}) for image in image_paths
        ]
        self._call_agent("load_end_to_end", self._upload_model(path), name, remote_paths)

    def unload_all(self) -> None:
        self._remote_paths.clear()
        self._call_agent("unload_all")

    def measure_workload(self, index: int, settle_s: float, window_s: float) -> dict[str, Any]:
        return self._call_agent("measure_workload", index, settle_s, window_s)

    def measure_idle(self, settle_s: float, window_s: float) -> dict[str, Any]:
        return self._call_agent("measure_idle", settle_s, window_s)

    def close(self) -> None:
        with suppress(subprocess.TimeoutExpired, ValueError):
            self._process.communicate(timeout=CLOSE_TIMEOUT_S)  # on EOF, the agent cleans up
        self._process.kill()
        self._process.wait()
        self._stderr.close()

    def _upload_files(self, contents: dict[str, bytes]) -> str:
        encoded = {name: base64.b64encode(content).decode() for name, content in contents.items()}
        return self._call_agent("store_files", encoded)

    def _upload_model(self, path: str) -> str:
        if path not in self._remote_paths:
            self._remote_paths[path] = self._upload_files(_read_model_files(Path(path)))
        return self._remote_paths[path]

    def _send_line(self, line: str) -> None:
        assert self._process.stdin
        with suppress(OSError):  # `_call_agent` reports the missing response
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()

    def _call_agent(self, method: str, *arguments: object) -> Any:
        assert self._process.stdout
        self._send_line(json.dumps([method, *arguments]))
        for line in self._process.stdout:
            if line.startswith(RESPONSE_PREFIX.encode()) and line.endswith(b"\n"):
                response = json.loads(line[len(RESPONSE_PREFIX) :])
                if "error" in response:
                    raise InputError(f"On {self._target}: {response['error']}")
                return response["value"]
        raise self._build_exit_error()

    def _build_exit_error(self) -> InputError:
        status = self._process.wait()
        self._stderr.seek(0)
        lines = self._stderr.read().decode(errors="replace").splitlines()
        reason = " ".join(lines[-3:]).rstrip(". ") or "the connection closed"
        if status == SSH_ERROR_STATUS or status < 0:
            return ConnectionLostError(
                f"Cannot reach {self._target}: {reason}. Check that ssh logs in "
                "to it without a prompt; ssh-copy-id sets up a key."
            )
        return InputError(
            f"Python on {self._target} exited with status {status}: {reason}. "
            "To select another interpreter: --target ssh://user@host/~/venv/bin/python"
        )
