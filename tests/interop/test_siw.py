"""iWARP against the kernel's siw, in both directions."""

import pytest
from harness import pair

pytestmark = pytest.mark.ci
slow = pytest.mark.slow

# Our options, and siw's parameters.
MODES = {
    "defaults": ("", {}),
    "plain": ("--no-crc --mpa 2", {}),
    "siw wants CRC": ("--no-crc", {"mpa_crc_required": "Y"}),
    "peer to peer": ("", {"peer_to_peer": "Y"}),
    "revision 1": ("--mpa 1", {"mpa_version": "1"}),
    "siw wants revision 1": ("", {"mpa_version": "1"}),
}
IN_CI = ("siw wants CRC", "peer to peer", "revision 1")
SIW_DEFAULTS = {"mpa_crc_required": "N", "peer_to_peer": "N", "mpa_version": "2"}
PROGRAMS = {
    "rping": ("rping -s -V -C 5 -S 60000 -a {address} -p {port}",
              "rping -c -V -C 5 -S 60000 -a {address} -p {port}"),
    "ucmatose": ("ucmatose -c 2 -b {address} -p {port}", "ucmatose -c 2 -s {address} -p {port}"),
    "rdma_client": ("rdma_server -s {address} -p {port}", "rdma_client -s {address} -p {port}"),
    **{tool: (f"{tool} -R -F -n 50 -p {{port}}", f"{tool} -R -F -n 50 -p {{port}} {{address}}")
       for tool in ("ib_write_bw", "ib_read_bw", "ib_send_lat")},
}


def cases():
    for program in ("rping", "ucmatose"):
        for mode in MODES:
            for family in ("IPv4", "IPv6"):
                in_ci = mode == "defaults" or (family == "IPv4" and mode in IN_CI)
                yield pytest.param(program, mode, family, marks=() if in_ci else slow)
    for program in ("rdma_client", "ib_write_bw", "ib_read_bw", "ib_send_lat"):
        yield pytest.param(program, "defaults", "IPv4", marks=slow)


def set_parameters(guest, values):
    if values:
        guest.run(["sh", "-ec", "; ".join(f"echo {value} >/sys/module/siw/parameters/{name}"
                                          for name, value in values.items())])


@pytest.mark.parametrize("server", ["siw", "verbena"])
@pytest.mark.parametrize("program, mode, family", cases())
def test_stock_programs(siw_lab, program, mode, family, server):
    options, parameters = MODES[mode]
    ends = [siw_lab.guest, siw_lab.host][::1 if server == "siw" else -1]
    port = siw_lab.host.free_port()
    address = ends[0].address if family == "IPv4" else ends[0].address6
    commands = [end.rdma(command.format(address=address, port=port),
                         f"--transport iwarp --explain {options}")
                for end, command in zip(ends, PROGRAMS[program])]
    if (program, mode, server) == ("rping", "revision 1", "siw"):
        # Revision 1 states no depths, so siw offers its program 0, and only -q overrides that.
        commands[0].append("-q")
    set_parameters(siw_lab.guest, parameters)
    try:
        processes = pair(ends[0], commands[0], ends[1], commands[1], port=port)
    finally:
        set_parameters(siw_lab.guest, {name: SIW_DEFAULTS[name] for name in parameters})
    for process in processes:
        assert "mismatch" not in process.output and "terminated" not in process.output
