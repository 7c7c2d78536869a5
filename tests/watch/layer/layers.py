"""What the tests of the watch layer share."""

import json
import re

WATCH, CHECK, DEVICE = (f"libverbena-{name}.so" for name in ("watch", "check", "preload"))


def library(build, name=WATCH):
    return build.dir / "lib/verbena" / name


def audit(build):
    """The layer with the observer of audit.c."""
    return build.program("plugins/libverbena-check-ad.so")


def paired(output):
    """Checks each process's last line from audit.c, and returns how many requests were paired."""
    lines = re.findall(r"^audit: paired (\d+), (.*)", output, re.M)
    assert {rest for _, rest in lines} == {"unpaired 0, lost 0, missing 0"}, output[-3000:]
    return sum(int(count) for count, _ in lines)


def stat_qps(host):
    return json.loads(host.run("verbena stat --json").stdout)["qps"]
