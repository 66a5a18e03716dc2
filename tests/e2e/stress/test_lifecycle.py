"""Suites 8 and 9: restarts and the rotation of secrets, under load."""

import json
import socket
import ssl
from pathlib import Path

from certificates import identity, issue
from conftest import eventually
from rig import await_calls, clean, seconds
from stock import Stock, encode, is_ones, ones, quantizing

ENDLESS = "--shape 1200x2048 --format nvfp4 --concurrency 3 --verify --duration 100000s"


def test_three_servers_restart_in_turn_and_no_request_fails(rig):
    servers = [rig.server() for _ in range(3)]
    handle = Stock(servers[0].address).call("Upload", tensor=ones(1), seal=True).handle
    load = rig.load(",".join(server.address for server in servers), ENDLESS)
    for turn in range(seconds(3, 30)):
        old = servers[turn % 3]
        await_calls(old, 5)
        if turn % 3 == 1:
            old.process.kill()
            old.process.wait()
        rig.stop(old)
        servers[turn % 3] = rig.server("--listen", old.address)
    await_calls(servers[2], 5)
    result = clean(load, interrupt=True)
    print(f"{result['verified']} verified requests, {result['retries']} retries")
    stale = Stock(servers[0].address).refusal("Download", handle=handle)
    assert stale.startswith("FAILED_PRECONDITION") and "before a restart" in stale


def test_draining_finishes_calls_and_tells_the_probes(rig):
    flags = ["--workers", "1", "--health-listen", "127.0.0.1:0"]
    server = rig.server(*flags, "--log-level", "info", device="fake-slow")
    probe = Stock(json.loads(server.log.read_text().splitlines()[-1])["health"])
    idle = socket.create_connection(("127.0.0.1", int(server.address.split(":")[1])))
    stock = Stock(server.address)
    calls = [stock.start("Quantize", encode("Quantize", **quantizing(100))) for _ in range(100)]
    # The counter is read first, so a call that ends meanwhile is missed and not counted twice.
    parts = ["requests_total", "in_flight_requests", "queued_requests"]
    eventually(lambda: sum(map(server.metric, parts)) == 100)
    server.process.terminate()
    eventually(lambda: probe.health("blockscale.v1.Blockscale") == "NOT_SERVING")
    assert probe.health() == "SERVING"
    assert all(is_ones(call.result()) for call in calls)
    assert server.process.wait(120) == 0
    idle.close()


def replace(path, text):
    Path("next").write_text(text)
    Path("next").rename(path)


def test_certificates_and_tokens_rotate_under_load(rig):
    def served_name():
        context = ssl.create_default_context(cafile="ca.crt")
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.load_cert_chain("client.crt", "client.key")
        context.set_alpn_protocols(["h2"])
        with (
            socket.create_connection(("127.0.0.1", int(server.address.split(":")[1]))) as plain,
            context.wrap_socket(plain, server_hostname="127.0.0.1") as secure,
        ):
            return secure.getpeercert()["subject"][0][0][1]

    def publish(turn):
        """As the kubelet does: the key and the certificate change together."""
        Path(str(turn)).mkdir()
        issue(f"{turn}/server", "ca", subject=f"CN=server-{turn}")
        Path("link").symlink_to(str(turn))
        Path("link").rename("current")

    def token(turn):
        return f"token-0123456789-{turn}"

    issue("ca")
    issue("client", "ca")
    publish(0)
    replace("tokens", f"me {token(0)}")
    replace("token", token(0))
    flags = [*identity("current/server"), "--tls-client-ca", "ca.crt", "--tokens", "tokens"]
    server = rig.server(*flags, "--log-level", "info")
    client = " ".join([*identity("client"), "--tls-ca ca.crt --token-file token"])
    # With two in flight at most, a slow server is never overloaded.
    client += " --concurrency 2"
    # The resident B is its name's, whichever token that has.
    loads = [
        rig.load(server.address, f"{job} {client} --verify --rate 50 --duration 100000s")
        for job in ["--shape 600x2048", "--op gemm --shape 4x64x256"]
    ]
    for method in ["Quantize", "Gemm"]:
        eventually(lambda name=method: server.metric("requests_total", method=name))
    for turn in range(1, seconds(2, 20)):
        publish(turn)
        replace("tokens", f"me {token(turn - 1)}\nme {token(turn)}")
        eventually(lambda n=turn: server.log.read_text().count("tokens_changed") == 2 * n - 1)
        replace("token", token(turn))
        replace("tokens", f"me {token(turn)}")
        eventually(lambda n=turn: server.log.read_text().count("tokens_changed") == 2 * n)
        eventually(lambda n=turn: served_name() == f"server-{n}")
        await_calls(server)
    for load in loads:
        clean(load, interrupt=True)
    clean(rig.load(server.address, f"{client} --shape 4x64 --requests 1"))
