"""A real sshd on the loopback interface, with minimal Python environments as ssh targets."""

import getpass
import importlib.util
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from .system_packages import find_program


class SshServer:
    def __init__(self, process, directory, port):
        self._process, self._directory = process, directory
        self.address = f"ssh://{getpass.getuser()}@127.0.0.1:{port}"
        self.target = self.create_target("numpy", "onnxruntime", "cv2")

    def create_target(self, *packages):
        """Return the `--target` of a virtual environment that has only `packages`."""
        environment = self._directory / f"it's {' & '.join(packages)}"
        if not environment.exists():
            venv.create(environment, symlinks=True)
            (site,) = environment.glob("lib/*/site-packages")
            for name in packages:
                package = Path(importlib.util.find_spec(name).origin).parent
                (site / name).symlink_to(package)
        return f"{self.address}{environment}/bin/python"

    def drop_connections(self):
        for session in psutil.Process(self._process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if session.name().startswith("sshd"):
                    session.kill()


@contextmanager
def run_loopback_sshd(directory, sshd_path):
    """Run an sshd for the current user. `directory/ssh` is a client wrapper to put on PATH."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for key in ("host", "user"):
        command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / key]
        subprocess.run(command, check=True)
    host_key = (directory / "host.pub").read_text()
    (directory / "known").write_text(f"[127.0.0.1]:{port} {host_key}")
    (directory / "client").write_text(
        f'IdentityFile "{directory}/user"\nIdentitiesOnly yes\n'
        f'UserKnownHostsFile "{directory}/known"\n'
    )
    (directory / "server").write_text(
        f'ListenAddress 127.0.0.1:{port}\nHostKey "{directory}/host"\nPidFile none\n'
        f'AuthorizedKeysFile "{directory}/user.pub"\nAuthenticationMethods publickey\n'
        "StrictModes no\n"
    )
    client = shlex.join([shutil.which("ssh"), "-F", str(directory / "client")])
    (directory / "ssh").write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    (directory / "ssh").chmod(0o755)
    if os.getuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # sshd requires it when run as root
    log = directory / "log"
    command = [sshd_path, "-D", "-f", directory / "server", "-E", log]
    with subprocess.Popen(command) as process:
        try:
            while not (log.exists() and "listening" in log.read_text()):
                assert process.poll() is None, log.read_text()
                time.sleep(0.02)
            yield SshServer(process, directory, port)
        finally:
            process.terminate()


@pytest.fixture(scope="session")
def sshd(tmp_path_factory, pytestconfig):
    """`sshd.target` is a --target that has only NumPy, ONNX Runtime and OpenCV."""
    if sys.platform == "win32":
        pytest.skip("the loopback sshd needs POSIX")
    sshd_path = find_program(pytestconfig, ["sshd"], "openssh-server")
    find_program(pytestconfig, ["ssh"], "openssh-client")
    directory = tmp_path_factory.mktemp("sshd")
    with run_loopback_sshd(directory, sshd_path) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(directory), prepend=os.pathsep)
        yield server
