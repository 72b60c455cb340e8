"""What the clouds' services and content networks do, played by servers on loopback."""

import json
import os
import sys
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import fsspec.config
import pytest

from common.data.store import Address, links
from common.data.store.transport import Request
from support import run


@pytest.fixture
def server(monkeypatch):
    """Starts a server whose function takes the request, and gives a status, headers and a body."""
    monkeypatch.setattr(links, "_file_systems", {})

    def serve(respond):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, headers, body = respond(self)
                self.send_response_only(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body.encode())

            do_PUT = do_GET

        started = running.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        started.socket.listen(256)
        threading.Thread(target=started.serve_forever, args=[0.01], daemon=True).start()
        running.callback(started.shutdown)
        return f"http://127.0.0.1:{started.server_port}"

    with ExitStack() as running:
        yield serve


def fetched(text, options=None, is_known=False):
    return Request(Address(text, options), (0, 4), is_known).answer().data


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_keeps_its_spelling_and_takes_no_header_to_another_origin(server, status):
    signed, seen = "/a%2Fb%7E//c?Credential=key%2F2026%2fs3&Signature=x%2B%3D%3A", []

    def respond(request):
        seen.append((request.path, request.headers))
        onwards = {"/set%2Ftar": "/near%2Fby", "/near%2Fby": other + signed, signed: f"{own}/back"}
        return (status, {"Location": onwards[request.path]}, "") if len(seen) < 4 else (200, {}, "data")

    own, other = server(respond), server(respond)
    secrets = {"headers": {"X-Api-Key": "hush", "Cookie": "hush"}}
    assert fetched(f"{own.replace('//', '//me:hush@')}/set%2Ftar", secrets) == b"data"
    assert [path for path, _ in seen] == ["/set%2Ftar", "/near%2Fby", signed, "/back"]
    secret = [
        sum(name in headers for name in ("X-Api-Key", "Cookie", "Authorization")) for _, headers in seen
    ]
    assert secret == [3, 3, 0, 0] and all(headers["Range"] == "bytes=0-3" for _, headers in seen)


@pytest.mark.parametrize("location", ["/again?hush", "ftp://127.0.0.1:1/hush", "http://127.0.0.1:hush/"])
def test_a_redirect_that_leads_nowhere_is_named_without_its_link(server, location):
    with pytest.raises(ValueError, match=r"/set (is redirected|can't be fetched)") as refusal:
        fetched(server(lambda _: (302, {"Location": location}, "")) + "/set")
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    ("bucket", "config", "variables", "place"),
    [
        ("photos", "", {}, "photos.s3.ap-east-1.amazonaws.com/a"),
        ("my.photos", "", {}, "s3.ap-east-1.amazonaws.com/my.photos/a"),
        ("photos", "", {"AWS_ENDPOINT_URL": "http://localhost:1"}, "localhost:1/photos/a"),
        ("photos", "", {"AWS_ENDPOINT_URL_S3": "http://localhost:1"}, "localhost:1/photos/a"),
        ("photos", "endpoint_url = http://localhost:1", {}, "localhost:1/photos/a"),
    ],
)
def test_a_link_is_signed_for_the_regions_host_unless_an_endpoint_is_set(
    server, tmp_path, bucket, config, variables, place
):
    """It only signs, which sends nothing."""
    (tmp_path / "config").write_text(f"[default]\nregion = ap-east-1\n{config}")
    del os.environ["AWS_ENDPOINT_URL"]
    os.environ.update(variables, AWS_CONFIG_FILE=str(tmp_path / "config"))
    url = urlsplit(links.link_to(Address(f"s3://{bucket}/a")).url)
    assert url.netloc + url.path == place and "ap-east-1%2Fs3" in url.query


def with_a_role(server, tokens):
    """Points botocore at a metadata server that hands out these tokens in turn. For None, it is too busy."""

    def respond(request):
        if not request.path.endswith("/role"):
            return 200, {}, "role"
        if (token := tokens.pop(0)) is None:
            return 429, {}, ""
        keys = {"AccessKeyId": "key", "SecretAccessKey": "secret", "Expiration": "2100-01-01T00:00:00Z"}
        return 200, {}, json.dumps(keys | {"Token": token})

    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    os.environ.update(AWS_EC2_METADATA_SERVICE_ENDPOINT=server(respond), AWS_EC2_METADATA_DISABLED="false")


def for_fresh_tokens(request):
    is_fresh = "Token=fresh" in request.path
    return (200, {}, "data") if is_fresh else (400, {}, "<Error><Code>ExpiredToken</Code></Error>")


@pytest.mark.parametrize("at_first", [None, "expired"])
def test_a_worker_whose_lookup_of_credentials_has_failed_looks_again(server, at_first):
    with_a_role(server, [at_first] * 2 + ["fresh"] * 2)
    os.environ["AWS_ENDPOINT_URL"] = server(for_fresh_tokens)
    assert fetched("s3://bucket/a", is_known=True) == b"data"


def test_a_cloud_storage_client_that_went_without_a_token_looks_again(server, monkeypatch):
    from google.oauth2.credentials import Credentials

    def respond(request):
        configured["token"] = Credentials("fresh")
        return (200, {}, "data") if request.headers["Authorization"] == "Bearer fresh" else (401, {}, "")

    # That is what gcsfs falls back to when its lookup fails.
    monkeypatch.setitem(fsspec.config.conf, "gs", configured := {"token": "anon"})
    os.environ["STORAGE_EMULATOR_HOST"] = server(respond)
    assert fetched("gs://bucket/a") == b"data"


@pytest.mark.parametrize(
    ("variables", "status", "said"),
    [({}, 69, "400 ExpiredToken"), ({"AWS_PROFILE": "mistyped"}, 2, "(mistyped) could not be found")],
)
def test_an_expired_token_is_worth_another_try_and_a_mistake_is_not(
    server, tmp_path, variables, status, said
):
    os.environ["AWS_ENDPOINT_URL"] = server(for_fresh_tokens)
    command = [sys.executable, "-m", "common.cli", "train", "imagenet", "--data", "s3://bucket/set"]
    command += ["--preset", "quick"]
    output = run(*command, cwd=tmp_path, env=variables, status=status)
    assert said in output and "Traceback" not in output


def test_a_store_that_says_slow_down_gets_fewer_requests_and_later_more_again(server):
    room, statuses, at_once, under_way = [4], [], [], set()

    def respond(request):
        under_way.add(request)
        at_once.append(len(under_way))
        statuses.append(status := 503 if len(under_way) > room[0] else 200)
        time.sleep(0.03)
        under_way.remove(request)
        return status, {}, "data"

    def fetch(count):
        for request in [Request(address) for _ in range(count)]:
            assert request.answer().data == b"data"

    address = Address(server(respond) + "/a")
    fetch(300)
    # With only a wait before each repeat, most requests would be refused.
    assert 0 < statuses.count(503) < 200 and max(at_once[-200:]) <= 8
    room[0] = 64
    fetch(300)
    assert max(at_once[-200:]) > 8
