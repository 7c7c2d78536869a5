"""Many QPs, many processes, large regions, and what idleness costs."""

import re
import signal
import time

import pytest

from harness import wait_until
from harness.device import (Ends, Stream, counters, cpu_nanoseconds, endless_pingpong, stat,
                            status_field)

GIB = 1 << 30


def scale(host, link, *arguments):
    return host.rdma([host.build.program("verbs_scale"), *arguments], link)


def test_2000_qps_work_and_cost_under_16_kib_each(host, link):
    output = host.run(["prlimit", "--nofile=1024", *scale(host, link, "qps", 2000)]).stdout
    assert int(re.search(r"bytes per QP: (\d+)", output)[1]) < 16 << 10


@pytest.mark.slow
def test_reads_on_many_qps_do_not_time_each_other_out(veth_host, link):
    Ends(veth_host, veth_host, link).perftest("ib_read_bw", "-s 65536 -q 2000 -n 16 -u 12 -N")


@pytest.mark.parametrize("mode", ["region", pytest.param("message", marks=pytest.mark.slow)])
def test_one_gib_with_64_kib_of_lockable_memory(host, link, mode):
    host.run(["prlimit", "--memlock=65536", *scale(host, link, mode, GIB)], timeout=600)


def run_clients(stream, hosts, flags, messages):
    clients = [stream.client(f"-n {messages} {flags}", host) for host in hosts]
    for process in (*clients, stream.server):
        process.wait(timeout=300)
    assert stream.verified() == [messages] * len(hosts)


def test_64_processes_at_once(host, link):
    run_clients(Stream(host, link, "-c 63"), [host] * 63, "", 20)


@pytest.mark.ci
def test_64_processes_with_a_small_dev_shm(veth_host):
    veth_host.admin("mount -t tmpfs -o size=64m shm /dev/shm")
    run_clients(Stream(veth_host, "", "-c 63"), [veth_host] * 63, "-s 65536", 100)


def test_32_senders_into_one_receiver(two_hosts):
    receiver, senders = two_hosts
    run_clients(Stream(receiver, "", "-c 32"), [senders] * 32, "-s 65536 -t 17", 50)


@pytest.mark.ci
def test_eight_busy_processes_on_two_cores_finish(host, link):
    streams = [Stream(host, link, "-b") for _ in range(4)]
    clients = [stream.client("-b -n 500") for stream in streams]
    for stream, client in zip(streams, clients):
        client.wait(timeout=300)
        stream.server.wait()
        assert stream.verified() == [500]


def test_an_idle_process_and_its_broker_never_run(host, link):
    process = host.start(scale(host, link, "idle", 600))
    process.wait_for("idle")
    pids = host.pids() if host.namespace else [process.pid]

    def a_still_second():
        before = cpu_nanoseconds(pids)
        time.sleep(1.2)
        return cpu_nanoseconds(pids) == before

    wait_until(a_still_second, "a second in which no thread runs", timeout=30)


@pytest.mark.parametrize("packets", [20_000, pytest.param(5_000_000, marks=pytest.mark.slow)])
def test_a_pingpong_stays_under_16_mib_in_all(veth_host, link, packets):
    server, client = endless_pingpong(veth_host, link, "-e")
    wait_until(lambda: not client.running or counters(veth_host)["tx_packets"] > packets,
               "the traffic", timeout=600)
    assert max(status_field(process.pid, "VmHWM") for process in (server, client)) < 16 << 10


def test_stat_sees_the_traffic_and_its_link(veth_host, link):
    client = Stream(veth_host, link).client()
    client.wait_for("sent")
    client.signal(signal.SIGSTOP)
    qps = stat(veth_host)["qps"]
    assert [qp["link"] for qp in qps] == ["udp" if link else "ring"] * 2
    assert all(qp["tx_payload_bytes"] + qp["rx_payload_bytes"] >= 20000 for qp in qps)
