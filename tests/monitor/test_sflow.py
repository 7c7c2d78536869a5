"""The sFlow collector: made-up datagrams, recorded ones, and a live Open vSwitch."""

import collections
import struct

import pytest

from harness import need, need_root, pair, shared, wait_until
from monitor_helpers import Exporter, verbena_json
from sflow_helpers import counter_sample, datagram, flow_sample, send

A, B = "10.0.0.1", "10.0.0.2"


@pytest.fixture
def collector(lo_host):
    return Exporter(lo_host, "--sflow", "127.0.0.1:0")


def feed(collector, datagrams):
    send(collector.host, collector.sflow_port, datagrams)
    collector.wait_for_datagrams(len(datagrams))
    return collector.scrape()


def frames(name):
    data, at = shared(f"captures/{name}").read_bytes(), 24
    while at < len(data):
        size, = struct.unpack_from("<I", data, at + 8)
        yield data[at + 16:at + 16 + size]
        at += 16 + size


# The counter samples are those that the datagrams hold; tshark 4.0 lists only 10 and 27 of them.
@pytest.mark.parametrize("rate, repeats, flow_samples, counter_samples",
                         [(1, 1, 96, 13), (16, 20, 133, 33)])
def test_recordings_give_their_known_answers(collector, rate, repeats, flow_samples,
                                             counter_samples):
    recording = frames(f"switch/ovs-sflow-1in{rate}-rocev2.pcap")
    got = feed(collector, [frame[42:] for frame in recording])
    assert got.sum("sflow_malformed_datagrams_total") == 0
    assert got.sum("sflow_flow_samples_total") == flow_samples
    assert got.sum("sflow_polled_samples_total") == counter_samples
    assert got.sum("sflow_flow_packets_total", agent="192.0.2.1") == flow_samples * rate
    for index, packets, octets in (("2", 54, 20584), ("3", 42, 4300)):
        assert got.values("switch_port_receive_packets_total", ifindex=index) == [packets * repeats]
        assert got.values("switch_port_receive_bytes_total", ifindex=index) == [octets * repeats]
    if rate == 1:
        assert sorted(got.values("sflow_flow_bytes_total")) == [4300, 20584]
        opcodes = collections.Counter(frame[42] for frame in frames("public/rxe-cm.pcap"))
        assert got.sum("sflow_operation_packets_total", operation="ack") == opcodes[0x11] > 0


def test_samples_are_decoded_and_scaled(collector):
    got = feed(collector, [datagram(
        flow_sample(A, B, 0x06, tos=26 << 2 | 2), flow_sample(A, B, 0x07, tos=26 << 2 | 3),
        flow_sample(B, A, 0x81, length=74, tos=48 << 2),
        flow_sample(B, A, 0x11, length=62, rate=10, after_bth=b"\x60\0\0\1"),
        flow_sample(A, B, 0x06, udp_port=53))])
    assert got.values("sflow_flow_bytes_total", src=A, dst=B, dscp="26") == [2 * 1082 * 1000]
    assert got.values("sflow_flow_ecn_marked_packets_total", src=A) == [1000]
    assert got.values("sflow_flow_cnps_total", src=B, dscp="48") == [1000]
    assert got.values("sflow_flow_sequence_naks_total", src=B, dscp="0") == [10]
    assert got.values("sflow_operation_packets_total", operation="write") == [2000]
    assert got.values("sflow_operation_messages_total", operation="write") == [1000]
    assert (got.sum("sflow_flow_samples_total"), got.sum("sflow_rdma_samples_total")) == (5, 4)


def test_a_packet_that_two_switches_sample_counts_once(collector):
    feed(collector, [datagram(flow_sample(A, B, 4), counter_sample(1, 5, 1), agent=agent)
                     for agent in ("192.0.2.1", "192.0.2.2")])
    view = verbena_json(collector.host, "top", "--exporter", collector.instance, "-i", 0.1)
    assert [(row["src"], row["dst"], row["bytes"]) for row in view["pairs"]
            if row["source"] == "sflow"] == [(A, B, 1082000)]
    assert [row["host"] for row in view["hosts"] if row["switch"]] == ["192.0.2.1", "192.0.2.2"]


def test_port_counters_survive_wraps_and_reordering(collector):
    got = feed(collector, [
        datagram(counter_sample(7, 1000, 2**32 - 10, sequence=1), uptime=20000),
        datagram(counter_sample(7, 3000, 5, sequence=3, name=b'swp"7\x1b'), uptime=22000),
        datagram(counter_sample(7, 2000, 2**32 - 5, sequence=2), uptime=21000)])
    assert got.values("switch_port_receive_packets_total") == [2**32 + 5]
    assert got.values("switch_port_receive_bytes_total") == [3000]
    assert got.values("switch_port_transmit_bytes_total") == []
    assert got.values("switch_port_info", interface=r'swp\"7\\x1b') == [1]


def test_malformed_datagrams_are_counted_and_dropped_whole(collector):
    good = datagram(flow_sample(A, B, 4), flow_sample(A, B, 4))
    bad = [b"", b"hello", b"\0\0\0\4" + good[4:], good[:-9], good[:30],
           good[:24] + b"\xff" * 4 + good[28:], datagram(flow_sample(A, B, 4, rate=0))]
    got = feed(collector, [*bad, good])
    assert got.sum("sflow_malformed_datagrams_total") == len(bad)
    assert got.values("sflow_flow_packets_total") == [2000]


def test_flows_past_the_limit_are_summed(collector):
    # A few at a time, since the socket's buffer may be small.
    for first in range(0, 36, 4):
        send(collector.host, collector.sflow_port, [
            datagram(*(flow_sample(f"10.1.{i}.{j}", B, 0x11, length=62, rate=1)
                       for j in range(250))) for i in range(first, first + 4)])
        collector.wait_for_datagrams(first + 4)
    got = collector.scrape()
    assert len(got.values("sflow_flow_packets_total")) == 8192 + 1
    assert got.values("sflow_flow_packets_total", src="other") == [9000 - 8192]


@pytest.mark.ci
def test_open_vswitch_samples_verbenas_traffic(network, two_hosts, workdir):
    need("ovs-vswitchd", "ovsdb-server", "ethtool", "ibv_rc_pingpong")
    need_root("Open vSwitch")
    a, b = two_hosts
    switch = network.switch
    collector = Exporter(switch, "--sflow", "127.0.0.1:0")
    own = Exporter(a)
    for host in two_hosts:
        host.admin("ethtool -K eth0 tx off")
    switch.admin(f"""
        export OVS_RUNDIR={workdir} OVS_LOGDIR={workdir} OVS_DBDIR={workdir}
        ovsdb-tool create
        ovsdb-server --remote=punix:db.sock --pidfile --detach
        ovs-vsctl --no-wait init
        ovs-vswitchd --disable-system --pidfile --detach
        ip link del br0
        ovs-vsctl --timeout=100 add-br ovs0 -- set bridge ovs0 datapath_type=netdev \\
            -- add-port ovs0 port1 -- add-port ovs0 port2 \\
            -- --id=@s create sflow agent=127.0.0.1 'target="127.0.0.1:{collector.sflow_port}"' \\
               header=128 sampling=1 polling=1 -- set bridge ovs0 sflow=@s""")
    pingpong = "ibv_rc_pingpong -g 0 -s 4096 -m 1024 -n 100"
    pair(b, b.rdma(pingpong), a, a.rdma(f"{pingpong} {b.address}"), port=18515)

    sent = own.scrape().sum("peer_transmit_bytes_total", peer=b.address)
    assert sent > 100 * 4096

    def agrees():
        got = collector.scrape()
        index = [labels["ifindex"] for name, labels, _ in got.samples
                 if labels.get("interface") == "port1"]
        return (index and got.sum("switch_port_receive_bytes_total", ifindex=index[0]) >= sent
                and got.sum("sflow_operation_messages_total", operation="send") >= 200
                and got.sum("sflow_flow_bytes_total", src=a.address, dst=b.address)
                == pytest.approx(sent, rel=0.02))
    wait_until(agrees, f"the switch to report {sent} bytes", 60)
