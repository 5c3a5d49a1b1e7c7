"""A real Ray cluster on loopback, in which each node has its own cache directory.

Run as a program, it reads the commands `add NAME CPUS` and `kill NAME` until standard input closes.
"""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil


class RayCluster:
    def __init__(self, process, directory):
        self._process, self.directory = process, directory
        self.address = self.send_command("add head 1")

    def send_command(self, command):
        print(command, file=self._process.stdin, flush=True)
        response = self._process.stdout.readline().strip()
        assert response, (self.directory / "log").read_text()
        return response

    def list_processes(self):
        return psutil.Process(self._process.pid).children(recursive=True)


@contextmanager
def start_ray_cluster(directory):
    # Even with its usage statistics off, a head node queries cloud metadata addresses to detect its
    # cloud provider, unless it finds this file.
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {
        "HOME": str(directory),
        "RAY_TMPDIR": str(directory),
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path]),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # otherwise it reports that statistics are off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, and no route to public DNS
        "RAY_health_check_period_ms": "500",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=directory,
            env=os.environ | environment,
            text=True,
            start_new_session=True,
        ) as process,
    ):
        yield RayCluster(process, directory)


def serve():
    from ray.cluster_utils import Cluster

    cluster, nodes = Cluster(), {}
    responses, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        match line.split():
            case "add", name, cpu_count:
                cache = Path.cwd() / name
                cache.mkdir(exist_ok=True)
                head_options = {
                    "include_dashboard": False,
                    "no_monitor": True,
                    "gcs_server_port": 0,
                }
                nodes[name] = cluster.add_node(
                    num_cpus=int(cpu_count),
                    node_ip_address="127.0.0.1",
                    env_vars={"LPSEARCH_CACHE": str(cache), "TMPDIR": str(cache)},
                    **({} if nodes else head_options),
                )
            case "kill", name:
                cluster.remove_node(nodes.pop(name), allow_graceful=False)
        print(cluster.address, file=responses, flush=True)
    cluster.shutdown()


if __name__ == "__main__":
    serve()
