"""The models and settings that the parts of the model benchmark share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kvplug.model.folder import read_manifest
from kvplug_bench.model.ours import Ours
from kvplug_bench.model.peer import Peer
from kvplug_bench.model.workloads import Sizes, Workloads
from kvplug_bench.peers.models import open_peer


@dataclass
class Bench:
    folder: Path
    peer_paths: Sequence[Path]
    reference: Path | None  # the unquantised export
    threads: int
    rounds: int
    sizes: Sizes

    @cached_property
    def vocab_size(self) -> int:
        return read_manifest(self.folder).vocab_size

    @cached_property
    def workloads(self) -> Workloads:
        return Workloads(self.folder)

    @cached_property
    def ours(self) -> Ours:
        return Ours(self.folder, threads=self.threads)

    @cached_property
    def peers(self) -> list[Peer]:
        return [open_peer(path, self.threads, self.vocab_size) for path in self.peer_paths]
