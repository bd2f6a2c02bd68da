"""Splits, MPI jobs that serve them, and hosts made of network namespaces."""

import ctypes
import json
import os
import shlex
import shutil
import signal
import tempfile
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import pytest
from serving import PATIENCE, Server
from support import BUILD, INGOT, ingot, run

# Naming the transports spares Open MPI a second of looking for others.
MPIRUN = shlex.split("mpirun --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1")
ON_ONE_HOST = shlex.split("--mca btl self,vader --mca oob_tcp_if_include lo")
# Without these, mpirun outlives the ranks by minutes when it cannot reach a host.
KEEPALIVE = shlex.split(
    "--mca oob_tcp_keepalive_time 1 --mca oob_tcp_keepalive_intvl 1 --mca oob_tcp_keepalive_probes 2"
)
# Where ingot ends the job itself, mpirun need not pause before it kills the ranks.
NO_PAUSES = {"OMPI_MCA_odls_base_sigkill_timeout": "0"}
CLONE_NEWNET = 0x40000000

needs_mpi = pytest.mark.skipif(
    not (shutil.which("mpirun") and (BUILD / "libingot-mpi.so").exists()),
    reason="Open MPI is not installed, or the build has no MPI module",
)


def split(model, folder, stages, *flags, **options):
    """The manifests of a new split, with each stage's `path` and `bytes`."""
    result = ingot("split", model, "--stages", stages, "-o", folder, "--json", *flags, **options)
    return [stage | {"path": Path(stage["path"])} for stage in json.loads(result.stdout)]


def manifest_path(stage):
    return stage["path"].with_suffix(".json")


def edit_manifest(stage, **changes):
    path = manifest_path(stage)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def swap(a, b):
    first, second = a.read_bytes(), b.read_bytes()
    a.write_bytes(second)
    b.write_bytes(first)


def flip_byte(path, offset):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset % path.stat().st_size)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), offset % path.stat().st_size)


def complaint(log):
    """The one error in a log."""
    errors = [line for line in log.splitlines() if line.startswith("ingot: ")]
    assert len(errors) == 1, log
    return errors[0]


class Job(Server):
    """`mpirun -n RANKS ingot serve`. Each rank has its own hub cache, and first runs `prelude`."""

    def __init__(self, ranks, *args, hosts=None, env=None, prelude=":"):
        self.hosts = hosts
        self.notes = tempfile.TemporaryDirectory()
        own = f"{self.notes.name}/$OMPI_COMM_WORLD_RANK"
        script = f'echo $$ >{own}.pid; export HF_HOME={own}; {prelude}; exec "$@"'
        mpirun = hosts.mpirun() if hosts else [*MPIRUN, *ON_ONE_HOST]
        launcher = [*mpirun, "-n", str(ranks), "sh", "-c", script, "rank"]
        super().__init__(*args, "-t", 1, env={"TMPDIR": self.notes.name, **(env or {})}, launcher=launcher)

    def pid(self, rank):
        return int(Path(self.notes.name, f"{rank}.pid").read_text())

    def downloads(self, rank):
        return sorted(path.name for path in Path(self.notes.name, str(rank)).glob("**/snapshots/**/*.*"))

    def status(self, rank, field):
        """A number from /proc/PID/status."""
        lines = Path(f"/proc/{self.pid(rank)}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field + ":"))

    def cpu_seconds(self, rank):
        threads = Path(f"/proc/{self.pid(rank)}/task").glob("*/schedstat")
        return sum(int(path.read_text().split()[0]) for path in threads) / 1e9

    def connect(self, **options):
        with self.hosts.inside(0) if self.hosts else nullcontext():
            return super().connect(**options)

    def terminate(self):
        os.kill(self.pid(0), signal.SIGTERM)

    def failure(self):
        """Waits for the job to fail, and gives its log."""
        try:
            assert self.process.wait(PATIENCE) != 0, self.log
            return self.log
        finally:
            self.kill()

    def kill(self):
        for note in Path(self.notes.name).glob("*.pid"):
            with suppress(OSError, ValueError):
                pid = int(note.read_text())
                if os.path.samefile(f"/proc/{pid}/exe", INGOT) and self.process.poll() is None:
                    os.kill(pid, signal.SIGKILL)
        super().kill()


def refusal_to_start(ranks, *args, **options):
    return complaint(Job(ranks, *args, env=NO_PAUSES, **options).failure())


class Hosts:
    """Machines on a switch. Each has its own network, host name and `self.disk`; nothing else can be reached
    from them. Open MPI starts its daemons on them as it would over ssh."""

    def __init__(self, folder, count):
        self.folder, self.count, self.disk = folder, count, folder / "disk"
        self.prefix = f"ingot-test-{os.getpid()}-"
        self.made = []

    def __enter__(self):
        if not shutil.which("ip"):
            pytest.skip("iproute2 is not installed")
        try:
            self.build()
        except AssertionError as refusal:
            self.__exit__()
            pytest.skip(f"hardware: network namespaces are not permitted here: {refusal}")
        return self

    def __exit__(self, *_):
        for name in self.made:
            for pid in run("ip", "netns", "pids", name).stdout.split():
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            run("ip", "netns", "delete", name)

    def ip(self, name, *commands):
        run("ip", "-n", f"{self.prefix}{name}", "-batch", "-", input="\n".join(commands) + "\n")

    def build(self):
        for name in ("switch", *range(self.count)):
            run("ip", "netns", "add", f"{self.prefix}{name}")
            self.made.append(f"{self.prefix}{name}")
        self.ip("switch", "link add lan up type bridge")
        self.disk.mkdir()
        for i in range(self.count):
            wire = f"link add port{i} up master lan type veth peer name eth0 netns {self.prefix}{i}"
            self.ip("switch", wire)
            self.ip(i, f"address add {self.address(i)}/24 dev eth0", "link set eth0 up", "link set lo up")
            (self.folder / f"disk{i}").mkdir()
        (self.folder / "hosts").write_text(
            "127.0.0.1 localhost\n" + "".join(f"{self.address(i)} node{i}\n" for i in range(self.count))
        )
        (self.folder / "enter").write_text(
            f"""#!/bin/sh
            number=${{1#node}} && shift && cd {shlex.quote(str(self.folder))} &&
            exec ip netns exec {self.prefix}$number unshare --uts sh -c '
                hostname node$0 && mount --bind hosts /etc/hosts && mount --bind disk$0 disk && exec "$@"
            ' $number "$@"
            """
        )
        (self.folder / "login").write_text(
            '#!/bin/sh\nhost=$1 && shift\nexec "${0%login}enter" $host sh -c "$*"\n'
        )
        for script in ("enter", "login"):
            (self.folder / script).chmod(0o755)
        run(self.folder / "enter", "node0", "true")

    @staticmethod
    def address(index):
        return f"192.0.2.{index + 1}"

    def mpirun(self):
        hosts = ",".join(f"node{i}" for i in range(self.count))
        over_tcp = ["--mca", "btl", "self,tcp", "--mca", "plm_rsh_agent", self.folder / "login"]
        return [
            self.folder / "enter",
            "node0",
            *MPIRUN,
            *over_tcp,
            *KEEPALIVE,
            "--mca",
            "plm_rsh_no_tree_spawn",
            "1",
            "--host",
            hosts,
        ]

    def give(self, index, stage):
        """Puts a stage's files on a host's disk, and returns where its GGUF is."""
        folder = self.folder / f"disk{index}" / "shards" / stage["split_id"]
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(manifest_path(stage), folder)
        return Path(shutil.copy(stage["path"], folder))

    def cut(self, index):
        self.ip("switch", f"link set port{index} down")

    def bytes_sent(self, index):
        shown = run("ip", "-n", f"{self.prefix}{index}", "-json", "-stats", "link", "show", "eth0").stdout
        return json.loads(shown)[0]["stats64"]["tx"]["bytes"]

    @contextmanager
    def inside(self, index):
        """Sockets that this thread makes meanwhile belong to that host."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.prefix}{index}") as away:
            assert setns(away.fileno(), CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert setns(home.fileno(), CLONE_NEWNET) == 0
