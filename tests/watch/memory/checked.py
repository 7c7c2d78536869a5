"""Runs a case of this folder under `verbena check`."""

import json


def check(host, command, options=(), status=3, **more):
    """Returns the ended process and its errors."""
    own = [] if host.namespace else ["--address", host.address]
    process = host.run(["verbena", "check", "--json", "found.json", *own, *options, "--", *command],
                       status=status, **more)
    findings = map(json.loads, (host.dir / "found.json").read_text().splitlines())
    return process, [finding for finding in findings if finding["severity"] == "error"]


def functions(finding):
    """Those of the offence's stack, from the innermost."""
    return [frame["function"] for frame in finding["stacks"][0]["frames"]]
