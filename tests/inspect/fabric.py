"""A model of an RC connection through a row of taps, which knows what it dropped and where."""

import heapq
import itertools
import random
from dataclasses import dataclass, field

from inspect_helpers import ACK, MS, SEND, US, Frame, aeth, roce

START = 1_700_000_000 * 10**9
NAK = 0x60


def changed(data, ttl=0, tos=None):
    """The frame after `ttl` routers. The ICRC covers none of what they change."""
    data = bytearray(data)
    data[22] -= ttl
    data[5] += ttl
    if tos is not None:
        data[15] = tos
    return bytes(data)


@dataclass
class Fabric:
    """10.0.0.1 sends to 10.0.0.2 and goes back after a loss. Hop N leads from tap N to N + 1."""

    taps: int = 2
    packets: int = 300
    loss: dict = field(default_factory=dict)  # by (hop, is_answer)
    routed: bool = False
    ids: bool = True  # without them, a resend equals its original
    gap: int = 40 * US
    seed: int = 1

    def __post_init__(self):
        self.dice, self.order = random.Random(self.seed), itertools.count()
        self.frames = [[] for _ in range(self.taps)]
        self.dropped = []  # (the last tap that saw it, its frame there, is_answer)
        self.events, self.free = [], {}
        self.next = self.acked = self.expected = 0
        self.refused, self.progress = False, START
        self.at(START, self.tick)
        while self.events:
            self.now, _, action, arguments = heapq.heappop(self.events)
            action(*arguments)

    def at(self, time, action, *arguments):
        heapq.heappush(self.events, (time, next(self.order), action, arguments))

    def send(self, is_answer, psn, syndrome=0x1F):
        ident = next(self.order) % 65536 if self.ids else 0
        if is_answer:
            data = roce(2, 1, ACK, 8, psn, aeth(syndrome, self.expected), ident=ident)
        else:
            data = roce(1, 2, SEND, 7, psn, bytes(64), ident=ident)
        self.at(self.now + US, self.pass_tap, 0, data, is_answer, psn, syndrome)

    def pass_tap(self, passed, data, is_answer, psn, syndrome):
        tap = self.taps - 1 - passed if is_answer else passed
        self.frames[tap].append(Frame(self.now, changed(data, passed * self.routed)))
        hop = (tap - is_answer, is_answer)
        if passed == self.taps - 1:
            self.at(self.now + US, self.answered if is_answer else self.received, psn, syndrome)
        elif self.now > START + 4 * self.gap and self.dice.random() < self.loss.get(hop, 0):
            self.dropped.append((tap, len(self.frames[tap]), is_answer))
        else:
            delay = 50 * US + int(self.dice.expovariate(1 / (10 * US)))
            self.free[hop] = max(self.free.get(hop, 0) + 1, self.now + delay)
            self.at(self.free[hop], self.pass_tap, passed + 1, data, is_answer, psn, syndrome)

    def tick(self):
        if self.now - self.progress > 4 * MS + self.gap:
            self.next, self.progress = self.acked, self.now
        if self.next < min(self.packets, self.acked + 16):
            self.send(False, self.next)
            self.next += 1
        if self.acked < self.packets:
            self.at(self.now + self.gap, self.tick)

    def received(self, psn, _):
        if psn <= self.expected:
            self.refused &= psn < self.expected
            self.expected += psn == self.expected
            self.send(True, self.expected - 1)
        elif not self.refused:
            self.refused = True
            self.send(True, self.expected, NAK)

    def answered(self, psn, syndrome):
        self.acked, self.progress = max(self.acked, psn + (syndrome != NAK)), self.now
        self.next = self.acked if syndrome == NAK else max(self.next, self.acked)

    def seen(self, tap, offset=0, ppm=0):
        """What the tap captured, by a clock of its own."""
        return [f.later(offset + (f.time - START) * ppm // 10**6) for f in self.frames[tap]]
