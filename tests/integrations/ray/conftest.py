import os
import subprocess
import sys
from dataclasses import dataclass

import psutil
import pytest

# Starts a cluster as the commands do, and holds it until stdin closes.
HOLDER = """
import sys
from leadout.integrations.ray import ray_cluster, worker_needs

with ray_cluster(None, 2, worker_needs(1, None)):
    import ray

    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


@dataclass
class Cluster:
    address: str
    holder: psutil.Process

    @property
    def processes(self):
        return self.holder.children(recursive=True)

    def kill(self, pid):
        (process,) = (process for process in self.processes if process.pid == pid)
        process.kill()


@pytest.fixture(scope="session")
def cluster():
    """One local cluster with room for two workers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", os.urandom(16).hex())  # or Ray writes one in the home folder
        line = [sys.executable, "-c", HOLDER]
        with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            address = holder.stdout.readline().decode().strip()
            assert address
            yield Cluster(address, psutil.Process(holder.pid))
