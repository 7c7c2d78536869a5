"""Within one host, neither the scheduler nor a resource limit makes a request fail."""

import os
import signal
import time

import pytest

from harness.device import Stream, sent

UC, UD = 3, 4


def peers(host, options, *arguments):
    return host.rdma([host.build.program("verbs_peers"), *arguments], options)


@pytest.mark.parametrize("case", ["stopped_responder", "breakpoint", "stopped_requester"])
def test_a_stopped_process_uses_up_no_retry(host, link, case):
    host.run(peers(host, link, case))


@pytest.mark.parametrize("options", ["--capture stopped.pcap", "--fault dup=1%", "--strict"])
def test_nor_under_a_capture_faults_or_strict(host, options):
    host.run(peers(host, options, "breakpoint"))


def test_nor_at_another_address(lo_host, build):
    program, port = build.program("verbs_stream"), lo_host.free_port()
    server = lo_host.start(lo_host.rdma([program, "127.0.0.2", port],
                                        "--wire --address 127.0.0.2"))
    server.wait_for("listening")
    client = lo_host.start(lo_host.rdma([program, "-t", 12, "127.0.0.3", port, "127.0.0.2"],
                                        "--wire --address 127.0.0.3"))
    client.wait_for("sent")
    server.signal(signal.SIGSTOP)
    time.sleep(0.5)  # several times what the client's retries last
    server.signal(signal.SIGCONT)
    client.signal(signal.SIGUSR1)
    client.wait()
    server.wait()


@pytest.mark.parametrize("case", ["killed_while_stopped", "killed_with_helper", "qp_gone",
                                  "beside_stopped"])
def test_a_peer_that_turns_out_to_be_gone_gives_an_error(host, link, case):
    host.run(peers(host, link, case))


def test_injected_loss_uses_up_retries(host):
    client = Stream(host, "--fault loss=100%").client("-t 12")
    assert "transport retry counter exceeded" in client.wait(status=3).stdout
    assert not sent(client)


@pytest.mark.parametrize("kind", [UC, UD], ids=["uc", "ud"])
@pytest.mark.parametrize("case", ["stopped_unreliable", "ended_unreliable"])
def test_unreliable_messages_wait_for_a_stopped_receiver(host, case, kind):
    host.run(peers(host, "", case, kind))


@pytest.mark.parametrize("runs", [pytest.param(1, marks=pytest.mark.ci),
                                  pytest.param(20, marks=pytest.mark.slow)])
def test_64_processes_all_to_all_on_two_cores_lose_no_qp(host, link, runs):
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    for _ in range(runs):
        host.run(["taskset", "-c", cores, *peers(host, link, "all_to_all", 64)], timeout=240)


def test_an_idle_ring_gives_its_memory_back_and_works_again(host):
    host.run(peers(host, "", "idle_ring"))


@pytest.mark.parametrize("left", range(5))
def test_a_process_that_is_out_of_descriptors_still_talks(host, link, left):
    host.run(peers(host, link, "few_descriptors", left))


@pytest.mark.parametrize("case", ["small_files", "little_memory"])
def test_a_process_that_cannot_make_or_map_a_ring_still_talks(host, case):
    host.run(peers(host, "", case))


def test_descriptors_in_flight_cost_neither_the_ring_nor_the_programs_limit(host):
    host.run(peers(host, "", "many_in_flight"))


def test_a_process_that_cannot_have_a_thread_is_told_so(host):
    process = host.run(peers(host, "--explain", "no_thread"))
    assert "ulimit -u" in process.stderr


@pytest.mark.parametrize("options", ["", "--wire", "--explain",
                                     "--explain --log why.txt --capture small.pcap --fault dup=1%"])
def test_a_thread_with_the_smallest_stack(host, options):
    host.run(peers(host, options, "small_stack"))


def test_the_smallest_stack_limit(host):
    host.run(host.rdma(["prlimit", "--stack=65536", host.build.program("verbs_scale"), "qps", 2]))


@pytest.mark.parametrize("script", ['ulimit -f 0; exec "$@" 2>why.txt >/dev/null',
                                    'mkfifo pipe; exec 3<>pipe 4>pipe 3<&-; exec "$@" 2>&4'],
                         ids=["SIGXFSZ", "SIGPIPE"])
def test_a_line_that_cannot_be_written_does_not_end_the_program(host, script):
    command = [host.build.program("verbs_peers"), "small_stack"]
    host.run(host.rdma(["sh", "-c", script, "sh", *command], "--explain"))
