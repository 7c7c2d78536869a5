"""Shell scripts that run inside `verbena cluster`."""

from .host import Command, Host, words
from .needs import Unavailable
from .process import Process

PRELUDE = """
on() { verbena on "$@"; }
await() {
    tries=0
    until "$@"; do
        [ $((tries += 1)) -lt 3000 ] || { echo "gave up waiting for: $*" >&2; exit 1; }
        sleep 0.02
    done
}
listens() { on "$1" ss -Hltn "sport = $2" | grep -q .; }
"""


def start_cluster(host: Host, script: str, options: Command = ()) -> Process:
    """The script stops at a failure, and has `on`, `await COMMAND` and `listens HOST PORT`."""
    need_cluster(host)
    watcher = [*host.watcher.command(), "--"] if host.watcher else []
    return host.start([*watcher, "verbena", "cluster", *words(options), "--",
                       "sh", "-ec", PRELUDE + script])


def in_cluster(host: Host, script: str, options: Command = (), status: int = 0) -> Process:
    return start_cluster(host, script, options).wait(status=status)


def need_cluster(host: Host) -> None:
    host.need_namespace()
    trial = host.run("unshare -Urpfn --mount-proc mount -t sysfs sysfs /sys", status=None)
    if trial.returncode:
        raise Unavailable(f"needs user namespaces ({trial.stderr.strip()})")
