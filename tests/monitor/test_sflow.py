"""The sFlow collector: made-up datagrams, recorded ones, and a live Open vSwitch."""

import collections
import re
import struct

import pytest

from harness import need, need_root, pair, shared, wait_until
from monitor_helpers import HERE, Exporter, verbena_json
from sflow_helpers import counter_sample, datagram, drop_notification, flow_sample, send

A, B = "10.0.0.1", "10.0.0.2"


@pytest.fixture
def collector(lo_host):
    return Exporter(lo_host, "--sflow", "127.0.0.1:0")


def feed(collector, datagrams):
    send(collector.host, collector.sflow_port, datagrams)
    collector.wait_for_datagrams(len(datagrams))
    return collector.scrape()


def frames(name):
    return frames_of(shared(f"captures/{name}").read_bytes())


def frames_of(data):
    at = 24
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


@pytest.mark.parametrize("sources", [(2, 3), (3, 2), (3,), (2,)])
def test_a_packet_that_is_sampled_both_in_and_out_counts_once(collector, sources):
    got = feed(collector, [datagram(*(flow_sample(A, B, 4, source=source) for source in sources))])
    assert got.values("sflow_flow_packets_total") == [1000]
    assert got.values("sflow_operation_packets_total") == [1000]


@pytest.mark.parametrize("later, packets, lost", [
    ([dict(sequence=2, pool=10000, drops=8)], 10000, 8),
    ([dict(sequence=10, pool=10500, drops=8)], 10500, 8),
    ([dict(sequence=2, pool=1000, drops=3)], 5000, 3),
    ([dict(sequence=3, pool=3000), dict(sequence=2, pool=2000), dict(sequence=4, pool=4000)], 4000,
     1),
    ([dict(sequence=2, pool=2000), dict(sequence=1, pool=900)], 3000, 0),
], ids=["dropped", "dropped and numbered", "no pool", "overtaken", "restarted"])
def test_lost_samples_are_made_up_for(collector, later, packets, lost):
    got = feed(collector,
               [datagram(flow_sample(A, B, 4, **fields)) for fields in [dict(pool=1000), *later]])
    assert got.values("sflow_flow_packets_total") == [packets]
    assert got.values("sflow_lost_samples_total") == [lost]


def test_drops_are_counted_by_port_reason_and_pair(collector):
    got = feed(collector, [datagram(
        *(drop_notification(A, B, 259, n) for n in range(1, 11)),
        drop_notification(B, A, 258, 11, output=0),
        drop_notification(B, A, 999, 12, drops=4), counter_sample(3, 1, 1, fcs_errors=7))])
    assert sorted((labels["ifindex"], labels["reason"], labels["src"], value)
                  for name, labels, value in got.samples
                  if name == "verbena_sflow_dropped_packets_total") == [
        ("2", "acl", B, 1), ("3", "999", B, 5), ("3", "no_buffer_space", A, 10)]
    assert got.values("switch_port_fcs_errors_total", ifindex="3") == [7]

    top = collector.host.start(["verbena", "top", "--exporter", collector.instance, "--json", "-i",
                                0.2, "-c", 600])
    top.wait_for(r'"dropped_packets":10,')
    send(collector.host, collector.sflow_port,
         [datagram(*(drop_notification(A, B, 259, n, drops=4) for n in range(13, 20)))])
    top.wait_for(rf'"suspects":\[\{{"host":"192.0.2.1"[^}}]*"port":3,[^}}]*'
                 f'no_buffer_space from {A} to {B}')


def test_a_pair_has_the_naks_and_cnps_that_answer_it(collector):
    feed(collector, [datagram(flow_sample(A, B, 4), flow_sample(B, A, 0x81, length=74),
                              flow_sample(B, A, 0x11, length=62, rate=10,
                                          after_bth=b"\x60\0\0\1"))])
    view = verbena_json(collector.host, "top", "--exporter", collector.instance, "-i", 0.1)
    assert [(row["sequence_naks"], row["cnps"])
            for row in view["pairs"] if row["src"] == A] == [(10, 1000)]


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


@pytest.mark.parametrize("name, metric, packets, sentence", [
    ("drop-notifications", "dropped", 10, "dropped 10 of the packets .* ifIndex 2 for reason 259"),
    ("ingress-and-egress", "flow", 1000, "stand for about 1000\\b"),
    ("agent-drops", "flow", 10000, "stand for about 10000\\b")])
def test_export_and_analyze_agree(collector, workdir, name, metric, packets, sentence):
    capture = (HERE / f"sflow-{name}.pcap").read_bytes()
    got = feed(collector, [frame[42:] for frame in frames_of(capture)])
    assert got.values(f"sflow_{metric}_packets_total", src=A, dst=B) == [packets]
    (workdir / "samples.pcap").write_bytes(capture)
    report = collector.host.run("verbena analyze samples.pcap").stdout
    assert re.search(sentence, " ".join(report.split()))
