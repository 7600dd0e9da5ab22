"""Which engine is chosen, and what is said when it can't be used. The only engines here are stand-ins."""

import hashlib
import io
import json
import os
import platform
import ssl
from http.server import BaseHTTPRequestHandler

import pytest

from envbuild.engine import Container, Engine
from envbuild.engine.endpoint import DEFAULT_ADDRESS, choose_endpoint
from envbuild.engine.ssh import ssh_command
from envbuild.errors import MachineError
from tests.support.engine import certificates, free_port
from tests.support.server import Loopback


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("DOCKER_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    return tmp_path


def context(config, name, host, files=(), skip=False):
    meta, tls = (config / "contexts" / it / hashlib.sha256(name.encode()).hexdigest() for it in ("meta", "tls"))
    meta.mkdir(parents=True), (tls / "docker").mkdir(parents=True)
    document = {"Name": name, "Metadata": {}, "Endpoints": {"docker": {"Host": host, "SkipTLSVerify": skip}}}
    (meta / "meta.json").write_text(json.dumps(document))
    for file in files:
        (tls / "docker" / file).touch()
    return meta / "meta.json"


def refusal(action):
    with pytest.raises(MachineError) as caught:
        action()
    assert caught.value.hint
    return caught.value.render()


class Elsewhere(BaseHTTPRequestHandler):
    """An engine on another machine, whose connection breaks in the midst of any log."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_response(200)
        if "/logs" in self.path:
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            self.wfile.write(b"9\r\n\1\0\0\0\0\0\0\1x\r\n")
            self.close_connection = True
            return
        info = {"ApiVersion": "1.41", "Name": "elsewhere", "KernelVersion": "0", "DockerRootDir": "/"}
        body = json.dumps({**info, "Config": {"Tty": False}, "StatusCode": 0, "State": {"OOMKilled": False}}).encode()
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET


@pytest.fixture
def elsewhere(monkeypatch):
    with Loopback(Elsewhere) as server:
        monkeypatch.setenv("DOCKER_HOST", f"tcp://{server.address}")
        yield f"tcp://{server.address}"


def test_the_host_comes_before_the_named_context_and_that_before_the_current_one(config, monkeypatch):
    context(config, "current", "unix:///current"), context(config, "named", "unix:///named")
    assert choose_endpoint().address == DEFAULT_ADDRESS
    (config / "config.json").write_text('{"currentContext": "current"}')
    for name, value, chosen in [
        ("DOCKER_HOST", "", "unix:///current"),
        ("DOCKER_CONTEXT", "default", DEFAULT_ADDRESS),
        ("DOCKER_CONTEXT", "named", "unix:///named"),
        ("DOCKER_HOST", "127.0.0.1", "tcp://127.0.0.1:2375"),
    ]:
        monkeypatch.setenv(name, value)
        assert choose_endpoint().address == chosen


def test_a_context_that_is_unknown_or_damaged_is_never_the_local_engine(config, monkeypatch):
    meta = context(config, "builder", "unix:///builder")
    (config / "config.json").write_text('{"currentContext": "bilder"}')
    said = refusal(choose_endpoint)
    assert "no Docker context 'bilder'" in said and "currentContext" in said and "did you mean 'builder'" in said
    monkeypatch.setenv("DOCKER_CONTEXT", "builder")
    meta.write_text("{")
    assert "gives no address" in refusal(choose_endpoint)


@pytest.mark.parametrize(
    ("files", "skip", "wanted"),
    [
        ((), False, None),
        ((), True, (False, False, False)),
        (["ca.pem"], False, (True, True, False)),
        (["cert.pem", "key.pem"], False, (True, False, True)),
        (["ca.pem", "cert.pem", "key.pem"], False, (True, True, True)),
    ],
)
def test_any_tls_file_of_a_context_means_tls(config, monkeypatch, files, skip, wanted):
    context(config, "far", "tcp://127.0.0.1:1", files, skip)
    monkeypatch.setenv("DOCKER_CONTEXT", "far")
    tls = choose_endpoint().tls
    assert (tls and (tls.verify, bool(tls.ca_cert), bool(tls.cert))) == wanted


def test_the_tls_variables(config, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "tcp://127.0.0.1")
    monkeypatch.setenv("DOCKER_CERT_PATH", str(config))
    assert choose_endpoint().tls is None
    monkeypatch.setenv("DOCKER_TLS_VERIFY", "1")
    assert "ca.pem is missing" in refusal(choose_endpoint)
    (config / "ca.pem").touch()
    assert (choose_endpoint().address, choose_endpoint().tls.verify) == ("tcp://127.0.0.1:2376", True)


@pytest.mark.parametrize("host", ["ftp://127.0.0.1", "tcp://127.0.0.1:x", "ssh://", "ssh://me:secret@127.0.0.1"])
def test_an_address_that_means_nothing(monkeypatch, host):
    monkeypatch.setenv("DOCKER_HOST", host)
    said = refusal(choose_endpoint)
    assert "can't read the engine's address" in said and "secret" not in said


def test_ssh_is_told_only_what_the_address_says():
    assert ssh_command("ssh://Box") == ["ssh", "-T", "--", "Box", "docker system dial-stdio"]
    there = "docker --host unix:///run/e.sock system dial-stdio"
    assert ssh_command("ssh://me@[::1]:2222/run/e.sock") == ["ssh", "-T", "-l", "me", "-p", "2222", "--", "::1", there]


@pytest.mark.parametrize(
    ("script", "words"),
    [("echo 'Host key verification failed.' >&2", "Host key verification"), ("exec /bin/sleep 60", "timed out")],
)
def test_an_ssh_that_fails_or_hangs(config, monkeypatch, script, words):
    monkeypatch.setattr("envbuild.engine.client._CONNECT_TIMEOUT", 1)
    monkeypatch.setenv("PATH", str(config))
    monkeypatch.setenv("DOCKER_HOST", "ssh://builder")
    assert "ssh is not installed" in refusal(Engine)
    (config / "ssh").write_text(f"#!/bin/sh\n{script}\n"), (config / "ssh").chmod(0o755)
    said = refusal(Engine)
    assert "ssh://builder (from DOCKER_HOST)" in said and words in said


def test_an_unreachable_engine_is_named_with_what_chose_it(config, monkeypatch):
    context(config, "far", address := f"tcp://127.0.0.1:{free_port()}")
    monkeypatch.setenv("DOCKER_CONTEXT", "far")
    assert f"{address} (from the context far): Connection refused" in refusal(Engine)


def test_an_engine_elsewhere_has_no_disk_here_and_no_proxy_on_this_loopback(elsewhere, config, monkeypatch):
    monkeypatch.setenv("http_proxy", near := f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("HTTPS_PROXY", far := "http://proxy.invalid:3128")
    engine = Engine()
    assert (engine.is_local, engine.data_folder, engine.proxies) == (False, None, {"HTTPS_PROXY": far})
    monkeypatch.setattr(platform, "node", lambda: "elsewhere")
    assert engine.proxies == {"http_proxy": near, "HTTPS_PROXY": far}
    (config / "config.json").write_text(json.dumps({"proxies": {elsewhere: {"httpProxy": far}}}))
    assert engine.proxies == {"http_proxy": far, "HTTP_PROXY": far}


def test_output_that_is_cut_short_is_the_machines_fault(elsewhere):
    with pytest.raises(MachineError, match="follow a container"):
        Container(Engine().api, "id").follow(60, io.BytesIO().write, io.BytesIO())


def test_only_the_engines_own_authority_counts(config, monkeypatch):
    (config / "other").mkdir()
    own, other = certificates(config), certificates(config / "other")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(own / "server-cert.pem", own / "server-key.pem")
    server = Loopback(Elsewhere)
    server._server.socket = tls.wrap_socket(server._server.socket, server_side=True)
    monkeypatch.setenv("DOCKER_HOST", f"tcp://{server.address}")
    monkeypatch.setenv("DOCKER_TLS_VERIFY", "1")
    with server:
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(other / "ca.pem"))
        assert Engine().info["Name"] == "elsewhere"
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(own / "ca.pem"))
        monkeypatch.setenv("DOCKER_CERT_PATH", str(other))
        assert "certificate verify failed" in refusal(Engine)
