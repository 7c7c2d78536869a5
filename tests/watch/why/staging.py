"""Staged hangs and failures, in the steps of stage.c, and asking `why` about them."""

import json
import re
import shlex
from typing import NamedTuple


class Hang(NamedTuple):
    """`a` is asked. `b` is its peer, which is staged first."""
    finding: str
    a: str
    b: str = "rts recv=8 spin"
    says: str = ""


GO = "rts await=staged"
# This peer sends once `a` is ready.
SENDS = "rts tell=staged await=go send take tell=sent sleep"
# This peer has a message from `a` by the time that `a` is staged.
TAKES = "rts recv=2 tell=staged take tell=took {}"
ASKS = f"{GO} recv unsignalled=send await=took"
RECEIVES = "rts recv=4 {} tell=go await=sent"

HANGS = {
    "never_armed": Hang("cq-not-armed", f"channels {GO} send block", says="first"),
    "not_armed_again": Hang("cq-not-armed", f"channels {GO} arm send event take send block",
                            says="again after each event"),
    "never_armed_with_no_qp": Hang("cq-not-armed", "channels open block", "sleep"),
    "not_armed_under_epoll": Hang("cq-not-armed", f"channels {RECEIVES.format('')} sleep=epoll",
                                  SENDS),
    "not_armed_under_poll": Hang("cq-not-armed", f"channels {GO} recv sleep=poll"),
    "not_armed_under_select": Hang("cq-not-armed", f"channels {GO} send sleep=select"),
    "solicited_only": Hang("solicited-only", f"channels {RECEIVES.format('arm=solicited')} block",
                           SENDS),
    "not_polled": Hang("cq-not-polled", f"{GO} send=3 sleep", says="3 completions"),
    "not_polled_with_a_channel": Hang("cq-not-polled", f"channels {RECEIVES.format('')} sleep",
                                      SENDS),
    "wrong_cq": Hang("cq-not-polled", f"split {GO} recv send spin", says=r"polls CQ \d+ instead"),
    "nothing_signalled": Hang("nothing-signalled", f"{GO} unsignalled spin"),
    "nothing_signalled_on_its_own_cq": Hang(
        "nothing-signalled", f"split {RECEIVES.format('')} take unsignalled spin=send", SENDS),
    "nothing_signalled_and_the_peer_waits_too": Hang("nothing-signalled", f"{ASKS} spin",
                                                     TAKES.format("spin"), "unless the peer sends"),
    "nothing_signalled_and_the_peer_sleeps": Hang("nothing-signalled", f"{ASKS} spin",
                                                  TAKES.format("sleep")),
    "no_receive": Hang("no-receive", f"{GO} send spin", "rts spin", "rnr_retry 7"),
    "no_receive_in_the_srq": Hang("no-receive", f"{GO} send=2 take spin", "srq rts recv spin",
                                  "send 2"),
    "nothing_signalled_to_itself": Hang("nothing-signalled",
                                        "loop recv=4 send take take unsignalled spin", "sleep"),
    "turns_a_message_away": Hang("no-receive", "rts tell=go await=sent spin",
                                 "rts tell=staged await=go send tell=sent spin"),
    "peer_in_init": Hang("peer-silent", f"timeout=0 {GO} send spin", "init sleep",
                         "not yet in RTR"),
    "peer_in_error": Hang("peer-silent", f"timeout=0 channels {GO} arm write block",
                          "rts state=ERR sleep", r"\(ERR\)"),
    "retries_ran_out": Hang("peer-silent", f"timeout=12 retry=1 {GO} send take sleep", "init sleep",
                            "retry counter exceeded.*not yet in RTR"),
    "unacked_completion_event": Hang("unacked-event", f"channels {GO} arm send event destroy_cq",
                                     says="ibv_ack_cq_events"),
    "unacked_cm_event": Hang("unacked-event", "resolve={address}:7 cm_event=unacked cm_destroy",
                             "sleep", "rdma_ack_cm_event"),
    "left_in_init": Hang("qp-not-ready", "init recv spin", "sleep", "INIT"),
    "failed_write": Hang("qp-error", f"{GO} bad_write take spin", says="remote access error"),
    "request_read_and_forgotten": Hang("not-accepted",
                                       "listen={address}:7471 tell=go cm_event sleep",
                                       "tell=staged await=go connect={address}:7471 sleep"),
    "never_accepted": Hang("not-accepted", "await=staged connect={address}:7471 sleep",
                           "listen={address}:7471 sleep", r"the server, process \d+"),
    "nothing_posted": Hang("nothing-posted", f"channels {GO} arm block"),
}

# What an adapter does not show, or Soft-RoCE does not do.
HANGS_ON_THE_DEVICE = {
    "queue_full": Hang("nothing-signalled", f"{GO} recv unsignalled=40 sleep", says="is full"),
    "stopped_after_the_post": Hang("no-receive", f"{GO} send stop", "rts spin"),
    "stopped_with_completions": Hang("cq-not-polled", f"{RECEIVES.format('')} stop", SENDS),
    "stopped_peer": Hang("peer-silent", f"{GO} await=stopped send spin", "rts recv stop",
                         "is stopped"),
    "receiving_from_the_stopped": Hang("peer-silent", f"{GO} await=stopped recv spin", "rts stop",
                                       "cannot come.*is stopped"),
    "peer_gone": Hang("peer-silent", f"timeout=0 {GO} send spin", "rts destroy_qp sleep", "gone"),
    "receiving_from_the_dead": Hang("peer-silent", f"{GO} recv spin", "rts destroy_qp sleep",
                                    "cannot come"),
    "armed_after_the_event": Hang("cq-not-polled", f"channels {GO} arm send event arm block",
                                  says="only a new completion"),
    "wrong_channel": Hang("unread-event", f"channels split {GO} recv arm arm=send send block"),
    "unacked_async_event": Hang("unacked-event",
                                "srq rts state=ERR async destroy_qp=staged", "rts sleep",
                                "ibv_ack_async_event"),
    "polling_seldom": Hang("qp-not-ready", "init recv pause_ms=250 spin", "sleep", "INIT"),
    "posted_in_rtr": Hang("qp-not-ready", "rtr send spin", says="RTR"),
    "left_in_sqd": Hang("qp-not-ready", f"{GO} state=SQD send spin", says="SQD"),
    "unnoticed_error": Hang("qp-error", "rts tell=go await=sent recv spin",
                            "rts tell=staged await=go bad_write take tell=sent sleep",
                            "ibv_get_async_event"),
    "overrun": Hang("cq-overrun", f"cqe=1 {GO} write=8 sleep"),
    "stopped_with_both_ends": Hang("no-receive", "loop send stop", "sleep"),
    "stopped_before_the_dead": Hang("peer-silent", "rts recv tell=go take await=sent recv stop",
                                    "rts tell=staged await=go send take destroy_qp tell=sent sleep",
                                    "cannot come"),
    "full_of_completed_requests": Hang("cq-not-polled",
                                       f"split {GO} recv write take=send write=8 flood",
                                       says="stays full"),
    "main_thread_ended": Hang("cq-not-armed", f"channels {GO} send end_main=poll"),
    "one_shot_epoll": Hang("cq-not-polled", f"channels {GO} arm send sleep=epoll_once",
                           says="or read its event"),
    "datagram_without_a_receive": Hang("no-receive", "ud rts tell=go await=sent spin",
                                       f"ud {SENDS}"),
    "wrong_qkey": Hang("packets-dropped", f"ud {RECEIVES.format('')} spin", f"ud qkey=8 {SENDS}"),
    "request_unread": Hang("not-accepted", "listen={address}:7471 tell=go await=sent sleep",
                           "tell=staged await=go connect={address}:7471 tell=sent sleep", "unread"),
    "cm_event_unread": Hang("unread-event", "resolve={address}:7 sleep", "sleep", "ADDR_RESOLVED"),
}

HEALTHY = {
    "blocked_for_a_message": Hang("", f"channels {GO} recv arm block"),
    "under_epoll": Hang("", f"channels {GO} recv arm sleep=epoll"),
    "spinning_for_a_message": Hang("", f"{GO} recv send take unsignalled spin"),
    "spinning_for_a_slow_reply": Hang("", f"{ASKS} spin", TAKES.format("sleep=delay"), "at work"),
    "blocked_for_a_slow_reply": Hang("", f"channels {ASKS} arm block", TAKES.format("sleep=delay"),
                                     "at work"),
    "waiting_for_its_peers_address": Hang("", "channels init recv arm sleep", "sleep"),
    "leaving_send_completions": Hang("", f"split {GO} recv send take=send send spin"),
    # As UCX waits for a message.
    "progressing_two_cqs": Hang("", f"split {RECEIVES.format('')} take unsignalled spin=both",
                                SENDS),
    "stopped_before_its_next_event": Hang(
        "", f"channels {RECEIVES.format('arm')} event take arm tell=again await=resent stop",
        "rts tell=staged await=go send take tell=sent await=again send take tell=resent sleep"),
    "peers_main_thread_ended": Hang("", f"{GO} recv spin", "rts end_main"),
    "streaming": Hang("", f"{GO} stream"),
    "listening": Hang("", "listen={address}:7471 sleep", "sleep"),
}


def stage(build, name, steps, address=""):
    peer = {"a": "b", "b": "a"}[name]
    return [build.program("why_stage"), name, peer, *shlex.split(steps.format(address=address))]


def ask(host, *pids):
    """The reports, in the same order."""
    asking = [host.start(["verbena", "why", pid, "--json"]) for pid in pids]
    return [json.loads(process.wait().stdout) for process in asking]


def check_verdict(name, report, hang):
    findings = report["findings"]
    if not hang.finding:
        assert findings == [], (name, findings)
        assert re.search(hang.says, report["verdict"]), (name, report)
        return
    assert findings and findings[0]["id"] == hang.finding, (name, report)
    assert re.search(hang.says, findings[0]["text"]), (name, findings)
    assert report["verdict"] == findings[0]["text"]
