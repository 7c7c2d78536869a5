"""Each option of `verbena run` changes something that can be seen from outside the device.

Every probe runs without its option and with it, so it fails if the option is ignored.
"""

import errno
import re
import socket

import pytest

from harness import need, wait_until
from harness.device import stat
from harness.effects import Arrivals


def conform(host, options, pattern):
    host.run(host.rdma([host.build.program("verbs_conformance"), pattern], options))


def devinfo_says(text):
    def probe(host, options):
        need("ibv_devinfo")
        return bool(re.search(text, host.run(host.rdma("ibv_devinfo -v", options)).stdout))
    return probe


def datagrams_arrive(size):
    def probe(host, options):
        arrivals = Arrivals(host, size)
        conform(host, options, "requests.a_read_sees_the_write_before_it")
        return arrivals.count() > 0
    return probe


def no_batch_arrives(host, options):
    return not datagrams_arrive(4200)(host, f"--wire {options}")


def packets_are_recorded(host, options):
    conform(host, options, "requests.a_read_sees_the_write_before_it")
    return any(path.stat().st_size > 60000 for path in host.dir.glob("run.pcap"))


def an_address_needs_a_grh(host, options):
    """With no GID index, this program addresses its peer by LID alone."""
    need("ibv_rc_pingpong")
    port = host.free_port()
    command = f"ibv_rc_pingpong -n 1 -p {port}"
    server = host.start(host.rdma(command, options))
    host.wait_port(port, server)
    host.run(host.rdma(f"{command} {host.address}", options), status=None)
    return "Failed to modify QP to RTR" in server.wait(status=None).stderr


def a_refusal_is_explained(host, options):
    command = [host.build.program("verbs_conformance"), "objects.remote_changes_need_local_write"]
    return "verbena: ibv_reg_mr" in host.run(host.rdma(command, options)).stderr


def explanations_go_to_a_file(host, options):
    on_stderr = a_refusal_is_explained(host, f"--explain {options}")
    return not on_stderr and "verbena: ibv_reg_mr" in (host.dir / "run.log").read_text()


def a_listener_leaves_its_tcp_port_free(host, options):
    need("rping")
    port = host.free_port()
    host.start(host.rdma(f"rping -s -a {host.address} -p {port}", options))
    wait_until(lambda: any(each["state"] == "LISTEN" for each in stat(host)["endpoints"]), "rping")
    with host.open_socket(socket.AF_INET, socket.SOCK_STREAM) as tcp:
        try:
            tcp.bind((host.address, port))
        except OSError as error:
            assert error.errno == errno.EADDRINUSE
            return False
    return True


def mpa_request(holds):
    """The flags and the revision follow the key (RFC 5044, section 7.1.1)."""
    def probe(host, options):
        conform(host, f"--transport iwarp --capture mpa.pcap {options}", "requests.signal_all_*")
        _, request = (host.dir / "mpa.pcap").read_bytes().split(b"MPA ID Req Frame", 1)
        return holds(request)
    return probe


PROBES = {
    "--transport iwarp": devinfo_says(r"transport:\s+iWARP"),
    "--wire": datagrams_arrive(0),
    "--capture run.pcap": packets_are_recorded,
    "--fault down=0s+1000s": devinfo_says("PORT_DOWN"),
    "--strict": an_address_needs_a_grh,
    "--explain": a_refusal_is_explained,
    "--log run.log": explanations_go_to_a_file,
    "--port-space separate": a_listener_leaves_its_tcp_port_free,
    "--address 127.0.0.9": devinfo_says(r"GID\[ +0\]:\s+::ffff:127\.0\.0\.9,"),
    "--device-name soft0": devinfo_says(r"hca_id:\s+soft0"),
    "--devices 3": devinfo_says(r"(?s)hca_id:\s+verbena2.*GID\[ +0\]:\s+::ffff:127\.2\.0\.1,"),
    "--device name=mlx5_0,address=127.0.0.9": devinfo_says(
        r"(?s)hca_id:\s+mlx5_0.*GID\[ +0\]:\s+::ffff:127\.0\.0\.9,"),
    "--like bnxt": devinfo_says(r"max_sge:\s+6\n"),
    "--no-batching": no_batch_arrives,
    "--no-crc": mpa_request(lambda request: not request[0] & 0x40),
    "--mpa 1": mpa_request(lambda request: request[1] == 1),
    # The top bit of the IRD's field asks for a ready-to-receive message (RFC 6581, section 9).
    "--mpa 2": mpa_request(lambda request: request[1] == 2 and not request[4] & 0x80),
}


@pytest.mark.parametrize("option", PROBES)
def test_an_option_takes_effect(network, option):
    without, given = network.loopback_host(), network.loopback_host()
    without.need_namespace()
    assert not PROBES[option](without, "")
    assert PROBES[option](given, option)


def test_every_option_has_a_probe(lo_host):
    listed = re.findall(r"^  (--[\w-]+)", lo_host.run("verbena run --help").stdout, re.M)
    assert set(listed) == {option.split()[0] for option in PROBES}
