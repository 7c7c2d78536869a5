"""Reads the guide's pages, plays their terminal sessions, and compares what was printed."""

import re
import signal
from collections import Counter
from dataclasses import dataclass, field

from harness import ROOT

GUIDE = ROOT / "docs/guide"
EXAMPLES = ROOT / "examples/guide"
CHAPTERS = sorted(GUIDE.glob("[0-9]*.md"))
FENCE = re.compile(r"^```(\w+)\n(.*?)^```$", re.M | re.S)
PORT = "7471"
ADDRESSES = {"server": "127.0.0.1", "client": "127.0.0.2", "": "127.0.0.2"}

# What differs from run to run. QP 1 and the CM's Q_Key do not.
VARIABLE = [
    (r"0x(?!000001\b|01234567\b)[0-9a-f]{6,}", "0xN"),
    (r"(psn|PSN) \d+", r"\1 N"),
    (r"rkey \w+", "rkey N"),
    (rf"(\d\.\d+):(?!{PORT})\d+", r"\1:N"),
    (r"leaked .*", "leaked ..."),
]


@dataclass
class Step:
    prompt: str
    command: str
    output: list[str] = field(default_factory=list)
    status: int = 0


def parse(block):
    steps = []
    for line in block.splitlines():
        if match := re.fullmatch(r"(server|client|)\$ (.*)", line):
            steps.append(Step(*match.groups()))
        elif line:
            steps[-1].output.append(line)
    return steps


def render(steps):
    """A blank line follows each command that printed something."""
    text = "".join("\n".join([f"{step.prompt}$ {step.command}", *step.output, ""]) +
                   ("\n" if step.output else "") for step in steps)
    return text.rstrip("\n") + "\n"


def is_dump(step):
    return step.command.startswith("verbena dump")


def is_injection(step):
    return step.command.startswith("verbena inject")


def play(host, steps):
    """Runs the commands in a shell each, and returns the steps as they really went."""
    port = PORT if host.namespace else str(host.free_port())
    started, client, injections = [], None, 0
    if any(map(is_injection, steps)):
        host.need_namespace()  # it reaches all of a user's programs
    for step in steps:
        if is_injection(step):  # the reader gives each after one more line of the client's
            injections += 1
            client.wait_for(rf"(^(?!verbena:).*\n(verbena:.*\n)*){{{injections}}}")
        script = "exec 2>&1; " + ("exec " if step.prompt else "") + step.command.replace(PORT, port)
        address = "" if "--device address=" in script else ADDRESSES[step.prompt]
        process = host.start(["sh", "-c", script], env={"VERBENA_ADDRESS": address})
        started.append(process)
        if step.prompt == "server":
            process.wait_for("listening")
        elif step.prompt and any(map(is_injection, steps)):
            client = process
        else:
            process.wait(status=None if step.prompt or "verbena run" in step.command else 0)
    if client:
        client.wait(status=None)

    played = []
    for step, process in zip(steps, started):
        interrupted = "^C" in step.output
        if interrupted:
            process.signal(signal.SIGINT)
        text = process.wait(status=None).stdout
        lines = re.sub(rf"(:|port ){port}\b", rf"\g<1>{PORT}", text).splitlines()
        if "..." in step.output and is_dump(step):  # early resends may stand between its lines
            found = not Counter(map(packet, step.output[:-1])) - Counter(map(packet, lines))
            lines = step.output if found else lines
        elif "..." in step.output:
            lines[step.output.index("..."):] = ["..."]
        played.append(Step(step.prompt, step.command, lines + ["^C"] * interrupted,
                           0 if interrupted else process.returncode))
    return played


def mask(line):
    for pattern, replacement in VARIABLE:
        line = re.sub(pattern, replacement, line)
    return line


def packet(line):
    return mask(re.sub(r"^\d+ | ackreq| msn \d+", "", line))


def packets(lines):
    """What each side sent, in order, without what depends on timing: resends, and when it acks."""
    sent, acks = {}, set()
    for line in lines:
        _, source, rest = line.split(" ", 2)
        if "RoCE" in rest:
            rest = re.sub(r" ackreq| msn \d+| psn \d+(?= CM )", "", rest)
        if re.search(r"RC_ACK qp \w+ psn \d+$", rest):
            acks.add(mask(rest.split(" ", 2)[2]))
        elif " CM MRA" not in rest and rest not in sent.setdefault(mask(source), []):
            sent[mask(source)].append(rest)
    return {source: [mask(rest) for rest in sent[source]] for source in sent}, acks


def essence(step):
    """What must be the same in the guide and in every run."""
    if is_dump(step) and "..." not in step.output:
        return packets(step.output)
    return [mask(line) for line in step.output]


def apply_diff(block, source):
    old, new = ("".join(line[1:] for line in block.splitlines(True) if line[0] in (sign, " "))
                for sign in "-+")
    text = source.read_text()
    assert text.count(old) == 1, f"{source.name} does not hold this once:\n{old}"
    source.write_text(text.replace(old, new))
