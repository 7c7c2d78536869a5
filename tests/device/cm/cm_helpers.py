"""Running the stock librdmacm programs."""

from harness import Guest, need, wait_until
from harness.device import stat
from harness.host import words

UDADDY_PORT = 7174


def await_listener(machine, port, server):
    """Waits until an id listens. On RoCE no TCP socket shows it."""
    def listens():
        assert server.running, server
        if isinstance(machine, Guest):
            rows = machine.run("rdma resource show cm_id").stdout.splitlines()
            return any("LISTEN" in row and f":{port} " in row + " " for row in rows)
        return any(each["state"] == "LISTEN" and each["local"].endswith(f":{port}")
                   for each in stat(machine)["endpoints"])
    wait_until(listens, f"a listener on port {port}")


# The server's command, the client's, and what the client must print.
STOCK = {
    "rping": ("rping -s -V -C 20 -S 3000 -a {address} -p {port}",
              "rping -c -V -v -C 20 -S 3000 -a {address} -p {port}", "rdma-ping-19:"),
    "rping-own-qp": ("rping -s -q -V -C 5 -a {address} -p {port}",
                     "rping -c -q -V -v -C 5 -a {address} -p {port}", "rdma-ping-4:"),
    "ucmatose": ("ucmatose -c 4 -b {address} -p {port}",
                 "ucmatose -c 4 -s {address} -p {port}", "return status 0"),
    "ucmatose-migrate": ("ucmatose -m -b {address} -p {port}",
                         "ucmatose -m -t 32 -a 14 -s {address} -p {port}", "return status 0"),
    "rdma_server": ("rdma_server -s {address} -p {port}",
                    "rdma_client -s {address} -p {port}", "rdma_client: end 0"),
    "rstream": ("rstream -T v -S 70000 -C 20 -I 2 -b {address} -p {port}",
                "rstream -T v -S 70000 -C 20 -I 2 -s {address} -p {port}", "custom"),
    "ib_write_bw": ("ib_write_bw -F -R -q 16 -n 20 -p {port}",
                    "ib_write_bw -F -R -q 16 -n 20 -p {port} {address}", "65536"),
    "udaddy": ("udaddy -c 3 -b {address}", "udaddy -c 3 -s {address}", "return status 0"),
    "rdma_xserver": ("rdma_xserver -c x -p {port}",
                     "rdma_xclient -c x -s {address} -p {port}", "end 0"),
}


def run_stock(name, server_machine, client_machine, address, options="", wrapper=()):
    *commands, proof = STOCK[name]
    port = UDADDY_PORT if name == "udaddy" else server_machine.free_port()
    server_line, client_line = (
        command.format(address=address, port=port)
        for command in commands)
    need(server_line.split()[0])
    server = server_machine.start(server_machine.rdma([*wrapper, *words(server_line)], options))
    await_listener(server_machine, port, server)
    client = client_machine.run(client_machine.rdma([*wrapper, *words(client_line)], options))
    assert proof in client.stdout, client
    return server.wait(), client
