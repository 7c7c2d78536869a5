"""Stands for a site's Prometheus and the proxy before it, on two loopback ports.

    site_server.py SETTINGS     prints "ports FRONT OTHER", and then each request as JSON

The settings, in JSON: `hosts` (names), `token`, `certificate`, `fail` (queries that have this text
fail), `warning`, `longest_url`, `no_post`, `link` (the labels of link_info).
Below /away it redirects to the other port, below /moved to itself, and below /loop for ever.
"""

import http.server
import json
import ssl
import sys
import threading
import time
import urllib.parse

SETTINGS = json.loads(sys.argv[1])
HOSTS = SETTINGS.get("hosts", ["node1", "node2"])
printing = threading.Lock()


def series(query):
    if query == "verbena_host_info":
        return [({"nodename": name}, name, 1) for name in HOSTS]
    if query.startswith(("rate(verbena_port_transmit_bytes", "rate(verbena_port_receive_bytes")):
        return [({"device": "mlx5_0", "port": "1"}, name, 1000) for name in HOSTS]
    if query == "verbena_port_link_info" and "link" in SETTINGS:
        return [({"device": "mlx5_0", "port": "1", **SETTINGS["link"]}, name, 1) for name in HOSTS]
    return []


class Handler(http.server.BaseHTTPRequestHandler):
    def reply(self, status, body, location=None):
        self.send_response(status)
        if location:
            self.send_header("Location", location)
        self.send_header("Content-Length", len(text := json.dumps(body).encode()))
        self.end_headers()
        self.wfile.write(text)

    def do_GET(self):
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        query = urllib.parse.parse_qs(form or self.path.partition("?")[2])["query"][0]
        first, _, rest = self.path[1:].partition("/")
        given = self.headers.get("Authorization")
        with printing:
            print(json.dumps({"front": self.server is front, "method": self.command,
                              "headers": dict(self.headers), "query": query}), flush=True)
        if len(self.path) > SETTINGS.get("longest_url", 1 << 20):
            self.reply(414, {})
        elif form and SETTINGS.get("no_post"):
            self.reply(405, {})
        elif first in ("away", "moved", "loop"):
            self.reply(302, {}, {"away": f"http://127.0.0.1:{other.server_port}/{rest}",
                                 "moved": f"/{rest}", "loop": self.path}[first])
        elif "token" in SETTINGS and given != f"Bearer {SETTINGS['token']}":
            self.reply(401, {"error": f"{given} is unknown"})
        elif SETTINGS.get("fail", "\0") in f"{query}\n":
            self.reply(422, {"status": "error", "error": "too many samples"})
        else:
            self.reply(200, {"status": "success", "data": {"resultType": "vector", "result": [
                {"metric": {**labels, "instance": f"{name}:9791"}, "value": [0, str(value)]}
                for labels, name, value in series(query)]},
                **({"warnings": [SETTINGS["warning"]]} if "warning" in SETTINGS else {})})

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


front, other = (http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
if "certificate" in SETTINGS:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(SETTINGS["certificate"], "key.pem")
    front.socket = context.wrap_socket(front.socket, server_side=True)
for server in front, other:
    threading.Thread(target=server.serve_forever, daemon=True).start()
print("ports", front.server_port, other.server_port, flush=True)
time.sleep(300)
