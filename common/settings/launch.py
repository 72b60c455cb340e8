"""The settings that say who starts the processes. None of them is part of a run."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from common.files.text import read_text, split_lines
from common.runtime.errors import InputError
from common.settings.kinds import Count, Once, Whole, seconds

Launcher = Literal["auto", "python", "torchrun", "accelerate", "horovod"]


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Who starts the processes, and where."""

    launcher: Once[Launcher] = "auto"
    """What starts the processes. auto is torchrun for more than one, and plain Python for one."""
    nproc: Once[Count | None] = None
    """Processes on each node. Default: one for each visible GPU, else one."""
    nnodes: Once[str] = "1"
    """Number of nodes, each of which runs this command; or MIN:MAX, for an elastic torchrun job."""
    node_rank: Once[Whole | None] = None
    """Which node this is, from 0. Node 0 keeps the run folder."""
    master_addr: Once[str | None] = None
    """Node 0's name or address."""
    master_port: Once[Annotated[int, Meta(ge=1, le=65535)] | None] = None
    """A free port on node 0. Default: 29500, or under Slurm one of the job's own."""
    hosts: Once[str | None] = None
    """For Horovod: host:processes,host:processes, or a host file. It reaches them by ssh."""
    interface: Once[str | None] = None
    """The network interface between the nodes. Default: the one towards node 0."""
    max_restarts: Once[Whole | None] = None
    """How often torchrun restarts the ranks after a failure. Default: 0, or 3 for an elastic job."""
    accelerate_config: Once[Path | None] = None
    """Accelerate's config file. Default: the one that `accelerate config` wrote, if any."""
    hang_timeout: Once[str] = "30m"
    """End the job if no rank makes progress for this long."""
    dry_run: Once[bool] = False
    """Print the launcher's command, and run nothing."""

    @property
    def nodes(self) -> tuple[int, int]:
        """The least and the most."""
        match = re.fullmatch(r"([1-9]\d*)(?::(\d+))?", self.nnodes)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"--nnodes is a number or a range such as 2:4, not {self.nnodes!r}")
        return int(match[1]), int(match[2] or match[1])

    @property
    def restarts(self) -> int:
        elastic = self.nodes[0] < self.nodes[1]
        return 3 * elastic if self.max_restarts is None else self.max_restarts

    @property
    def host_slots(self) -> dict[str, int]:
        return read_hosts(self.hosts) if self.hosts else {}

    @property
    def chosen_launcher(self) -> Launcher:
        """A flag that only one launcher has chooses it."""
        implied: Launcher = "horovod" if self.hosts else "accelerate" if self.accelerate_config else "auto"
        return implied if self.launcher == "auto" else self.launcher

    def check(self) -> None:
        """Refuses settings that contradict each other."""
        seconds(self.hang_timeout, "--hang-timeout", least=1)
        launcher, (least, most) = self.chosen_launcher, self.nodes
        if launcher == "python" and max(self.nproc or 1, most) > 1:
            raise InputError("--launcher python runs one process; more need torchrun")
        for given, name, owner in (
            (self.hosts, "--hosts", "horovod"),
            (self.accelerate_config, "--accelerate-config", "accelerate"),
            (self.max_restarts or least < most, "--max-restarts, or a range of nodes,", "torchrun"),
        ):
            if given and launcher not in ("auto", owner):
                raise InputError(f"{name} is for --launcher {owner}")
        if least < most and not self.restarts:
            raise InputError("an elastic job goes on by restarting, so --max-restarts can't be 0")
        if launcher == "horovod" and (most > 1 or (self.hosts and self.nproc)):
            raise InputError("Horovod takes nodes and their processes as --hosts, not as --nnodes or --nproc")
        if most > 1 and (self.node_rank or 0) >= most:
            raise InputError(f"--node-rank counts from 0, so with {most} nodes it can't be {self.node_rank}")
        if most == 1 and self.node_rank:
            raise InputError("--node-rank needs --nnodes")


def read_hosts(hosts: str) -> dict[str, int]:
    """From `a:4,b:4`, or a file with such an entry, or Horovod's `a slots=4`, on each line."""
    in_file = ":" not in hosts and Path(hosts).is_file()
    entries = split_lines(read_text(Path(hosts))) if in_file else hosts.split(",")
    slots: dict[str, int] = {}
    for number, entry in enumerate(entries, 1):
        if not (entry := entry.partition("#")[0].strip()):
            continue
        match = re.fullmatch(r"(\w[\w.-]*)(?::|\s+slots=)([1-9]\d*)", entry)
        if not match or match[1] in slots:
            where = f"{hosts}, line {number}" if in_file else "--hosts"
            raise InputError(f"{where}: expected each host once, as name:processes, not {entry!r}")
        slots[match[1]] = int(match[2])
    if not slots:
        raise InputError(f"--hosts {hosts} names no host")
    return slots
