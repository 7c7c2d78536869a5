"""What the end-to-end tests and the benchmarks share: the build, hosts, processes and the lab."""

from .build import ROOT, Build
from .host import Host, Machine, Network, pair
from .lab import Guest, Lab
from .needs import Unavailable, need, need_module, need_root, shared
from .process import Process, wait_until

__all__ = [
    "ROOT", "Build", "Guest", "Host", "Lab", "Machine", "Network", "Process", "Unavailable",
    "need", "need_module", "need_root", "pair", "shared", "wait_until",
]
