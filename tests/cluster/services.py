"""SLURM with two nodes, munge and Prometheus: the real programs, on loopback, with all their files in one folder."""

import json
import os
import re
import socket
import subprocess
import urllib.parse
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.launching.gate import wait_until

ROOT = Path(__file__).parents[2]
NODES = ("n1", "n2")


class Services(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def serve(self, name, *command, **options):
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options)
        self.callback(process.wait)
        self.callback(process.terminate)

    def logs(self):
        return "\n".join(f"{log.name}:\n{log.read_text()[-2000:]}" for log in self.folder.glob("*.log"))


class Slurm(Services):
    """Jobs in the partition `urgent` preempt the others. Each node claims four cores and two GPUs."""

    def start(self, free_port):
        folder = self.folder
        (folder / "munge.key").touch(mode=0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        munge = {name: folder / f"munge.{name}" for name in ("key", "pid", "seed")}
        options = [f"--{name}-file={path}" for name, path in munge.items()]
        self.serve("munged", "munged", "--foreground", "--force", f"--socket={folder / 'munge'}", *options)
        wait_until((folder / "munge").exists, self.logs, 60)

        (folder / "slurm.conf").write_text(self._configuration(free_port))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf")}
        self.serve("slurmctld", "slurmctld", "-D", env=os.environ | self.environment)
        for node in NODES:
            (folder / node).mkdir()
            self.serve(node, "slurmd", "-D", "-N", node, env=os.environ | self.environment)
        wait_until(self._idle, self.logs, 120)
        self.callback(self.cancel_all)

    def run(self, *command, env=os.environ, check=True):
        environment = dict(env) | self.environment
        done = subprocess.run(list(map(str, command)), env=environment, cwd=self.folder, capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout + done.stderr + self.logs()
        return done.stdout.strip()

    def submit(self, flags, *arguments, env=os.environ):
        script = ROOT / "launch" / "train.sbatch"
        environment = dict(env) | {"TMPDIR": str(self.folder / "local")}
        (self.folder / "local").mkdir(exist_ok=True)
        return self.run("sbatch", "--parsable", *flags.split(), script, *arguments, env=environment)

    def show(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def output(self, job):
        return "".join(path.read_text() for path in self.folder.glob(f"slurm-{job}.out"))

    def wait_for(self, job, condition):
        """Fails at once if the job ends first."""

        def met():
            ended = self.show(job)["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "NODE_FAIL", "TIMEOUT")
            found = condition()
            assert found or not ended, self.output(job) + self.logs()
            return found

        return wait_until(met, lambda: self.output(job) + self.logs())

    def wait_for_state(self, job, state):
        self.wait_for(job, lambda: self.show(job)["JobState"] == state)

    def restart_now(self, job):
        """A requeued job would wait two minutes. Started at once, it can meet its old credentials' revocation."""
        self.wait_for_state(job, "PENDING")
        self.run("scontrol", "update", f"JobId={job}", "StartTime=now+4")

    def cancel_all(self):
        self.run("scancel", "--me")
        wait_until(lambda: not self.run("squeue", "--noheader"), self.logs)

    def _idle(self):
        return self.run("sinfo", "-h", "-N", "-p", "batch", "-o", "%t", check=False).split() == ["idle"] * len(NODES)

    def _configuration(self, free_port):
        folder, host = self.folder, socket.gethostname().partition(".")[0]
        nodes = (f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()}" for node in NODES)
        return "\n".join([
            "ClusterName=test", f"SlurmctldHost={host}(127.0.0.1)", f"SlurmctldPort={free_port()}", "SlurmUser=root",
            "CommunicationParameters=NoCtldInAddrAny,NoInAddrAny", f"AuthInfo=socket={folder / 'munge'}",
            f"StateSaveLocation={folder / 'state'}", f"SlurmdSpoolDir={folder}/%n", "MailProg=/bin/true",
            f"SlurmctldPidFile={folder}/slurmctld.pid", f"SlurmdPidFile={folder}/%n.pid",
            "ProctrackType=proctrack/linuxproc", "TaskPlugin=task/none", "SelectType=select/cons_tres",
            "SelectTypeParameters=CR_CPU", "SlurmdParameters=config_overrides", "GresTypes=gpu",
            "PreemptType=preempt/partition_prio", "PreemptMode=REQUEUE", "KillWait=120", "MessageTimeout=60",
            "SchedulerParameters=sched_interval=1,batch_sched_delay=0",
            *(f"{node} CPUs=4 Gres=gpu:2" for node in nodes),
            "PartitionName=batch Nodes=ALL Default=YES PriorityTier=1",
            "PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=20",
            "PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=off", "",
        ])  # fmt: skip


class Prometheus(Services):
    """As `make monitor` starts it."""

    def start(self, free_port):
        self.address, self.targets = f"127.0.0.1:{free_port()}", self.folder / "targets"
        self.serve("prometheus", ROOT / "monitoring" / "start.sh", self.folder, self.address, self.folder / "data")
        wait_until(self._ready, self.logs, 120)

    def ask(self, endpoint, **parameters):
        url = f"http://{self.address}/api/v1/{endpoint}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=60) as answer:
            return json.load(answer)["data"]

    def query(self, expression):
        return self.ask("query", query=expression)["result"]

    def values(self, expression):
        return [float(series["value"][1]) for series in self.query(expression)]

    def _ready(self):
        with suppress(OSError):
            return self.values("vector(1)")
