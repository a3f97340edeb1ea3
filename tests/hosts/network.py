"""Hosts that are network namespaces of this machine, with a Dask cluster that uses TLS.

This process must be alone in a new network namespace, as `make hosts` arranges. It becomes the
switch, and the host of the client.
"""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from distributed import Client, Security

from tests.dask_clusters import HANG_TIMEOUT_SECONDS, wait_until

# Without this workaround, the scheduler closes healthy TLS connections.
PRELOAD = "tests.openssl_errors"
SUBNET = "10.77.0"
SCHEDULER = f"tls://{SUBNET}.2:8786"


def is_isolated():
    return sys.platform == "linux" and list(psutil.net_if_addrs()) == ["lo"] and os.geteuid() == 0


def _run_command(command):
    subprocess.run(command.split(), check=True, capture_output=True)


@contextmanager
def _start_process(arguments, log, **options):
    with log.open("w") as file:
        process = psutil.Popen(arguments, stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


@dataclass
class Host:
    number: int
    pid: int

    @property
    def ip(self):
        return f"{SUBNET}.{self.number}"

    def wrap_command(self, command):
        return f"nsenter --target {self.pid} --net {command}"

    def connect(self):
        _run_command(f"ip link add port{self.number} type veth peer name eth0 netns {self.pid}")
        _run_command(f"ip link set port{self.number} master switch up")
        for setting in ("link set lo up", f"address add {self.ip}/24 dev eth0", "link set eth0 up"):
            _run_command(self.wrap_command(f"ip {setting}"))

    def disconnect(self):
        """Drop this host's packets silently, as a failed switch port does."""
        _run_command(f"ip link set port{self.number} nomaster")

    @contextmanager
    def block_route_to(self, other):
        """Drop this host's packets to `other` silently, by using an unassigned MAC address."""
        neighbor_entry = f"{other.ip} lladdr 02:00:00:00:00:00 dev eth0"
        _run_command(self.wrap_command(f"ip neighbor replace {neighbor_entry}"))
        try:
            yield
        finally:
            _run_command(self.wrap_command(f"ip neighbor delete {neighbor_entry}"))


def _create_host(stack, number, directory):
    namespace_process = stack.enter_context(
        _start_process(["unshare", "--net", "sleep", "inf"], directory / "namespace.log")
    )
    parent_namespace = os.readlink("/proc/self/ns/net")
    wait_until(lambda: os.readlink(f"/proc/{namespace_process.pid}/ns/net") != parent_namespace)
    host = Host(number, namespace_process.pid)
    host.connect()
    return host


@contextmanager
def start_cluster_on_hosts(n_workers, directory, environment):
    """Yield a client and the workers' hosts by address. Dask's own commands start everything."""
    key, certificate = directory / "key.pem", directory / "certificate.pem"
    _run_command(
        f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=dask -keyout {key} -out {certificate}"
    )
    tls = f"--tls-ca-file {certificate} --tls-cert {certificate} --tls-key {key}"
    dask, root = Path(sys.executable).with_name("dask"), Path(__file__).parents[2]
    environment = os.environ | environment | {"PYTHONPATH": str(root)}
    with ExitStack() as stack:
        _run_command("ip link add switch type bridge")
        stack.callback(_run_command, "ip link delete switch")
        for setting in (
            "link set lo up",
            f"address add {SUBNET}.1/24 dev switch",
            "link set switch up",
        ):
            _run_command(f"ip {setting}")
        scheduler_host, *hosts = (
            _create_host(stack, 2 + index, directory) for index in range(1 + n_workers)
        )
        commands = {
            scheduler_host.number: scheduler_host.wrap_command(
                f"{dask} scheduler --host {SCHEDULER}"
            )
        }
        for host in hosts:
            options = f"--host {host.ip} --nthreads 1 --memory-limit 2GiB --preload-nanny {PRELOAD}"
            commands[host.number] = host.wrap_command(f"{dask} worker {SCHEDULER} {options}")
        for number, command in commands.items():
            arguments = f"{command} --no-dashboard --preload {PRELOAD} {tls}".split()
            stack.enter_context(
                _start_process(arguments, directory / f"{number}.log", env=environment)
            )
        security = Security(
            tls_ca_file=str(certificate),
            tls_client_cert=str(certificate),
            tls_client_key=str(key),
            require_encryption=True,
        )
        client = Client(SCHEDULER, security=security, timeout=2 * HANG_TIMEOUT_SECONDS)
        stack.enter_context(client).wait_for_workers(n_workers, timeout=4 * HANG_TIMEOUT_SECONDS)
        by_ip, workers = {host.ip: host for host in hosts}, client.scheduler_info(-1)["workers"]
        yield client, {address: by_ip[workers[address]["host"]] for address in sorted(workers)}
