"""TLS, tokens, and what one client can learn of another."""

import json
import os
from pathlib import Path

import grpc
import pytest
from certificates import identity, issue
from conftest import blockscale, eventually, fails, succeeds
from stock import Stock, encode, ones, quantizing

ALICE, BOB = "alice-0123456789abcdef", "bob-0123456789abcdef"


@pytest.fixture(autouse=True)
def secrets(in_scratch_folder):
    issue("ca")
    for name in ["server", "alice", "bob"]:
        issue(name, "ca")
    Path("tokens").write_text(f"alice {ALICE}\nbob {BOB}\n")
    Path("token").write_text(ALICE + "\n")


def info(server, *flags, **options):
    return blockscale("info", "--server", server.address, *flags, **options)


def with_certificate(server, name):
    files = [Path(path).read_bytes() for path in ["ca.crt", f"{name}.key", f"{name}.crt"]]
    return Stock(server.address, credentials=grpc.ssl_channel_credentials(*files))


def test_tls_and_a_token_are_both_needed(start_server):
    server = start_server(*identity("server"), "--tokens", "tokens")
    issue("other")
    trusting = ["--tls-ca", "ca.crt"]
    token = ["--token-file", "token"]
    assert info(server, *trusting, *token).returncode == 0
    assert info(server, *trusting, env=os.environ | {"BLOCKSCALE_TOKEN": BOB}).returncode == 0
    assert "needs a token" in info(server, *trusting).stderr
    wrong = os.environ | {"BLOCKSCALE_TOKEN": BOB + "x"}
    assert "does not accept" in info(server, *trusting, env=wrong).stderr
    for flags in [[], ["--tls"], ["--tls-ca", "other.crt"], [*trusting, "--tls-server-name", "x"]]:
        assert "no answer" in info(server, *flags, *token).stderr
    assert server.metric("requests_total", code="UNAUTHENTICATED") == 2
    log = server.log.read_text()
    assert '"client":"token:alice"' in log
    assert ALICE not in log and BOB not in log


def test_a_name_other_than_the_address_can_be_verified(start_server):
    issue("named", "ca", "DNS:blockscale.test")
    server = start_server(*identity("named"))
    assert info(server, "--tls-ca", "ca.crt").returncode == 1
    assert (
        info(server, "--tls-ca", "ca.crt", "--tls-server-name", "blockscale.test").returncode == 0
    )


def test_mutual_tls_takes_only_its_authority(start_server):
    server = start_server(*identity("server"), "--tls-client-ca", "ca.crt")
    issue("other")
    issue("mallory", "other", subject="alice")
    assert info(server, "--tls-ca", "ca.crt", *identity("alice")).returncode == 0
    assert info(server, "--tls-ca", "ca.crt", *identity("mallory")).returncode == 1
    assert info(server, "--tls-ca", "ca.crt").returncode == 1


def test_a_public_address_needs_tls_and_authentication():
    public = ["--listen", "0.0.0.0:0", "--metrics-listen", "off"]
    for flags in [[], identity("server"), ["--tokens", "tokens"]]:
        assert "--insecure" in fails(*public, *flags)


def test_a_token_is_never_sent_to_another_host_in_plaintext(server):
    not_loopback = server.address.replace("127.0.0.1", "0.0.0.0")
    result = blockscale("info", "--server", not_loopback, "--token-file", "token")
    assert "plaintext" in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tls-cert", "server.crt"], "go together"),
        (["--tls-cert", "server.crt", "--tls-key", "bob.key"], "PEM key of"),
        (["--tls-cert", "server.key", "--tls-key", "server.key"], "PEM certificate"),
        ([*identity("server"), "--tls-client-ca", "absent"], "cannot read"),
        (["--tls-client-ca", "ca.crt"], "needs --tls-cert"),
        (["--tokens", ""], "is empty"),
        (["--tokens", "token"], "line 1 is not NAME TOKEN"),
        (["--tokens", "/dev/null"], "has no token"),
    ],
)
def test_bad_security_files_stop_the_server(flags, message):
    said = fails("--listen", "127.0.0.1:0", "--metrics-listen", "off", *flags)
    assert message in said and ALICE not in said


def test_token_files_work_as_people_save_them(start_server):
    Path("tokens").write_bytes(f"\ufeff# team\r\n\r\n alice\t{ALICE} \r\n".encode())
    Path("token").write_bytes(f"\ufeff{ALICE}\r\n".encode())
    assert info(start_server("--tokens", "tokens"), "--token-file", "token").returncode == 0
    Path("secret/..data").mkdir(parents=True)
    Path("secret/..data/bob").write_text(BOB)
    Path("secret/bob").symlink_to("..data/bob")
    assert Stock(start_server("--tokens", "secret").address, BOB).call("Describe").server.version


def test_a_removed_token_stops_working_and_a_broken_file_changes_nothing(start_server):
    server = start_server("--tokens", "tokens")
    alice, bob = Stock(server.address, ALICE), Stock(server.address, BOB)
    Path("tokens").write_text("short one\n")
    eventually(lambda: "tokens_kept" in server.log.read_text())
    alice.call("Describe")
    Path("tokens").write_text(f"bob {BOB}\n")
    eventually(lambda: alice.refusal("Describe").startswith("UNAUTHENTICATED"))
    bob.call("Describe")


@pytest.mark.parametrize("by", ["token", "certificate"])
def test_a_client_reaches_only_its_own_handles_and_regions(start_server, share, by):
    if by == "token":
        server = start_server("--tokens", "tokens")
        alice, bob = Stock(server.address, ALICE), Stock(server.address, BOB)
    else:
        server = start_server(*identity("server"), "--tls-client-ca", "ca.crt")
        alice, bob = with_certificate(server, "alice"), with_certificate(server, "bob")
    handle = alice.call("Upload", tensor=ones(1), seal=True).handle
    unsealed = alice.call("Upload", tensor=ones(1)).handle
    region = {"part": "PART_DATA", "region": share(alice, 2048).name, "length": 2048}
    mine = bob.call("Quantize", **quantizing(1)).output
    for method, fields in [
        ("Download", {"handle": handle}),
        ("Release", {"handle": handle}),
        ("Amax", {"input": {"handle": handle}}),
        ("Upload", {"handle": unsealed, "seal": True}),
        ("Dequantize", {"input": mine, "dtype": 1, "resident": {"into": handle}}),
        ("Dequantize", {"input": mine, "dtype": 1, "output_slices": [region]}),
        ("Amax", {"input": {"dtype": 1, "shape": [1024], "slices": [region]}}),
    ]:
        said = bob.refusal(method, **fields)
        assert said.startswith("NOT_FOUND") and "1024" not in said, (method, said)
    assert alice.call("Download", handle=handle, part=1).data == ones(1)["data"]
    assert handle[-32:] not in server.log.read_text()


def test_a_unix_client_is_its_user(start_server, tmp_path):
    server = start_server("--listen", f"unix:{tmp_path}/socket")
    succeeds("info", "--server", server.address)
    eventually(lambda: f'"client":"uid:{os.getuid()}"' in server.log.read_text())


def test_the_health_port_is_plaintext_and_has_nothing_else(start_server):
    server = start_server(
        *identity("server"), "--tokens", "tokens", "--health-listen", "127.0.0.1:0"
    )
    lines = [json.loads(line) for line in server.log.read_text().splitlines()]
    probe = Stock(next(line["health"] for line in lines if line["event"] == "ready"), ALICE)
    assert probe.health() == probe.health("blockscale.v1.Blockscale") == "SERVING"
    assert probe.refusal("Describe").startswith("UNIMPLEMENTED")


def test_a_compressed_request_is_not_inflated(server):
    request = encode("Quantize", **quantizing(1024))
    call = Stock(server.address).start("Quantize", request, compression=grpc.Compression.Gzip)
    assert call.code() == grpc.StatusCode.UNIMPLEMENTED
