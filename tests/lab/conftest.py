"""The scripted program, and a real Slurm of one node to run it on."""

import os
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

import simspt

# The node claims more CPUs than it has, so that Slurm is free to run jobs side by side.
SLURM_CONF = """
ClusterName=simspt
SlurmctldHost=localhost
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
TmpFS={home}
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
MpiDefault=pmix
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=1
NodeName=localhost CPUs=16
PartitionName=all Nodes=localhost Default=YES State=UP
"""
# Slurm resolves no name on a host whose only address is 127.0.0.1.
ISOLATE = (
    "hostname localhost && ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo && cat"
)
CLIENTS = ("sbatch", "srun", "squeue", "sinfo", "scancel")


def wait_until(is_done, what):
    deadline = time.monotonic() + 90
    while not is_done():
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.1)


class Slurm:
    def __init__(self, home):
        self.home = home

    def ask(self, client, *words):
        command = [self.home / "bin" / client, *words]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    def finish(self):
        wait_until(lambda: not self.ask("squeue", "--noheader"), "Slurm's jobs to end")

    def run(self, *words):
        """Submit a job and wait for it, which `sbatch --wait` is seconds slower at."""
        subprocess.run([self.home / "bin/sbatch", *words], check=True)
        self.finish()


@pytest.fixture(scope="session")
def slurm_node(need):
    """It has a network of its own with only a loopback device, which its clients enter."""
    programs = {name: need(name) for name in (*CLIENTS, "munged", "slurmctld", "slurmd", "nsenter")}
    with ExitStack() as stack:

        def start(*command, **options):
            process = stack.enter_context(subprocess.Popen(command, **options))
            stack.callback(process.terminate)
            return process

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        # Not pytest's folder, whose path may be too long for a socket.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        network = start("unshare", "--net", "--uts", "sh", "-c", ISOLATE, **pipes)
        if not network.stdout.readline():
            pytest.skip("network namespaces need root")
        enter = [programs["nsenter"], f"--target={network.pid}", "--net", "--uts"]

        for folder in ("bin", "state", "spool"):
            (home / folder).mkdir()
        (conf := home / "slurm.conf").write_text(SLURM_CONF.format(home=home))
        for name in CLIENTS:
            line = f'SLURM_CONF={conf} exec {" ".join(enter)} {programs[name]} "$@"'
            (home / "bin" / name).write_text(f"#!/bin/sh\n{line}\n")
            (home / "bin" / name).chmod(0o755)
        (home / "munge.key-file").touch(0o600)
        (home / "munge.key-file").write_bytes(os.urandom(128))

        log = stack.enter_context((home / "log").open("w"))
        options = {"stderr": log, "env": {**os.environ, "SLURM_CONF": str(conf)}, "cwd": home}
        files = (f"--{name}={home}/munge.{name}" for name in ("socket", "key-file", "pid-file"))
        seed = f"--seed-file={home}/munge.seed"
        start(*enter, programs["munged"], "--foreground", "--force", seed, *files, **options)
        wait_until((home / "munge.socket").exists, "munged")
        for daemon in ("slurmctld", "slurmd"):
            start(*enter, programs[daemon], "-D", **options)
        node = Slurm(home)
        wait_until(lambda: node.ask("sinfo", "--noheader", "--format=%t") == "idle", "the node")
        yield node


@pytest.fixture
def slurm(slurm_node, monkeypatch):
    monkeypatch.setenv("PATH", f"{slurm_node.home / 'bin'}:{os.environ['PATH']}")
    yield slurm_node
    slurm_node.ask("scancel", "--partition=all")
    slurm_node.finish()


@pytest.fixture(scope="session")
def compile_program(need):
    markers = Path(simspt.__file__).with_name("include")

    def build(folder, *flags, name="scripted", compiler="mpicc"):
        source, binary = Path(__file__).with_name("programs") / f"{name}.c", str(folder / name)
        words = ["-g", "-rdynamic", f"-I{markers}", *flags, source, "-o", binary]
        subprocess.run([need(compiler), *words], check=True)
        return binary

    return build


@pytest.fixture(scope="session")
def scripted(compile_program, tmp_path_factory):
    return compile_program(tmp_path_factory.mktemp("scripted"), "-O2")
