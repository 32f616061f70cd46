"""A real S3 server on loopback: SeaweedFS, with its telemetry off and dummy keys."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack

KEY, SECRET = "DUMMYKEY4TESTS", "dummy-secret-for-tests"
_SERVICES = ("master", "volume", "filer", "s3")
LIMITED_KEY = "LIMITEDTOAPREFIX"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


class Seaweed:
    def __init__(self, folder):
        self._folder = folder
        names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        keys = [{"accessKey": KEY, "secretKey": SECRET}]
        user = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        rights = [f"{action}:tests/limited/*" for action in ("Read", "Write", "List")]
        keys = [{"accessKey": LIMITED_KEY, "secretKey": SECRET}]
        limited = {"name": "limited", "credentials": keys, "actions": rights}
        (folder / "s3.json").write_text(json.dumps({"identities": [user, limited]}))
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }

    def start(self):
        flags = {
            **self._ports,
            "dir": self._folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.telemetry.url": "http://127.0.0.1:9",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 100,
            "volume.minFreeSpace": 0,
            "s3": "true",
            "s3.config": self._folder / "s3.json",
            "s3.port.iceberg": 0,
        }
        words = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(words, cwd=self._folder, stdout=log, stderr=log)

    def client(self):
        """Amazon's own client, so that nothing of ours reads back what we wrote."""
        import botocore.session

        return botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
        )

    def make_bucket(self, name):
        deadline = time.monotonic() + 90
        while True:
            try:
                socket.create_connection(("127.0.0.1", self._ports["s3.port"])).close()
                self.client().create_bucket(Bucket=name)
                return self.client().put_object(Bucket=name, Key="ready", Body=b"x" * 5000)
            except Exception:
                if time.monotonic() > deadline or self._process.poll() is not None:
                    raise
                time.sleep(0.2)

    def stop(self):
        self._process.kill()
        self._process.wait()


class Prefix:
    """One test's place in the bucket."""

    def __init__(self, server, bucket, name):
        self.server, self._client = server, server.client()
        self._bucket, self._name = bucket, name

    def __truediv__(self, name):
        return f"s3://{self._bucket}/{self._name}/{name}"

    def put(self, name, data):
        self._client.put_object(Bucket=self._bucket, Key=f"{self._name}/{name}", Body=data)
        return self / name

    def upload(self, folder, name):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{name}/{path.relative_to(folder)}", path.read_bytes())
        return self / name

    def snapshot(self, name):
        prefix = f"{self._name}/{name}/"
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket, Prefix=prefix
        )
        keys = [entry["Key"] for page in pages for entry in page.get("Contents", [])]
        return {
            key.removeprefix(prefix): self._client.get_object(Bucket=self._bucket, Key=key)[
                "Body"
            ].read()
            for key in keys
            if not key.endswith("/")
        }
