"""An S3 server on loopback, and a relay that puts delay and faults before it. The tests use these too."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import threading
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal
from urllib.parse import quote

_INSTALLED = Path(__file__).parent.parent / ".venv/seaweedfs/bin"
WEED = shutil.which("weed") or shutil.which("weed", path=_INSTALLED)
NO_WEED = "SeaweedFS is not installed: micromamba create -p ./.venv/seaweedfs -c conda-forge seaweedfs"
KEY, SECRET = "local-key-id", "local-secret-key"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))

Fault = Literal["drop", "cut", "stall"] | bytes | None
"""Close the connection at once, close it within the answer, never answer, or give this answer instead."""


def keep_clients_local() -> None:
    """Else they would look for the user's own keys and endpoints, and ask the clouds' metadata servers."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_", "GOOGLE_", "GCE_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    nowhere = "http://127.0.0.1:1"
    os.environ.update(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET, AWS_ENDPOINT_URL=nowhere)
    os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true", STORAGE_EMULATOR_HOST=nowhere)


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


class S3Server:
    """SeaweedFS, with its data in `folder`. Anyone may read the bucket `public`, and only KEY the others."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._ports = folder, free_ports(8)
        self.port = self._ports[0]
        owner = {"name": "owner", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        identities = [owner | {"actions": ["Admin"]}, {"name": "anonymous", "actions": ["Read:public"]}]
        (folder / "keys.json").write_text(json.dumps({"identities": identities}))

    def start(self) -> None:
        """Returns once it serves."""
        parts = [
            f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        ]
        flags = [f"-{part}={port}" for part, port in zip(parts, self._ports, strict=True)]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.telemetry=false"]
        flags += ["-s3", "-s3.config=keys.json", "-s3.port.iceberg=0", "-master.peers=none", "-dir=."]
        flags += ["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock", "-volume.max=100"]
        flags += [
            "-master.volumeSizeLimitMB=1024",
            "-volume.minFreeSpace=0",
            "-filer.saveToFilerLimit=1000000",
        ]
        with (self._folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [WEED or "weed", "server", *flags], cwd=self._folder, stdout=log, stderr=log, env={}
            )
        deadline = time.time() + 90
        while self.process.poll() is None and time.time() < deadline:
            with suppress(OSError), _DIRECT.open(f"http://127.0.0.1:{self.port}/status", timeout=5):
                return
            time.sleep(0.05)
        self.kill()
        raise RuntimeError(f"SeaweedFS did not start:\n{(self._folder / 'log').read_text()[-2000:]}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        for port in self._ports:  # No flag moves these sockets.
            for left in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                left.unlink()

    def put(self, name: str, data: bytes | None) -> None:
        """`name` is BUCKET/KEY, and None deletes it."""
        # For its first 15 s, SeaweedFS refuses all but the small files that its filer keeps itself.
        url, deadline = f"http://127.0.0.1:{self._ports[6]}/buckets/{quote(name)}", time.time() + 30
        request = urllib.request.Request(url, data, method="DELETE" if data is None else "PUT")
        while True:
            try:
                _DIRECT.open(request).close()
                return
            except OSError:
                if time.time() > deadline:
                    raise
                time.sleep(1)

    def upload(self, folder: Path, to: str) -> None:
        """`to` is BUCKET/FOLDER."""
        for path in filter(Path.is_file, folder.rglob("[!.]*")):
            self.put(f"{to}/{path.relative_to(folder)}", path.read_bytes())


class Relay:
    """Passes requests without a body on to a port on loopback, each `delay` seconds late."""

    def __init__(self, port: int, delay: float = 0) -> None:
        self.delay, self._port = delay, port
        self.fault: Callable[[str], Fault] = lambda request: None
        self.requests: list[str] = []
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024)
        )
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    async def _serve(self, client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError), ExitStack() as connections:
            connections.callback(to_client.close)
            server, to_server = await asyncio.open_connection("127.0.0.1", self._port, limit=2**22)
            connections.callback(to_server.close)
            while True:
                request = await client.readuntil(b"\r\n\r\n")
                self.requests.append(request.decode())
                fault = self.fault(request.decode())
                await asyncio.sleep(self.delay)
                if fault == "stall":
                    await client.read()
                if fault in ("drop", "stall"):
                    return
                if isinstance(fault, bytes):
                    to_client.write(fault)
                    return
                to_server.write(request)
                head = await server.readuntil(b"\r\n\r\n")
                length = head.lower().partition(b"content-length:")[2].partition(b"\r")[0]
                body = await server.readexactly(int(length))
                to_client.write(head + (body[: len(body) // 2] if fault == "cut" else body))
                if fault == "cut" or head.startswith(b"HTTP/1.0"):
                    return
