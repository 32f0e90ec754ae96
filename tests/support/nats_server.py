"""A real nats-server on a free loopback port."""

import socket
import subprocess

from helpers import eventually, program


class NatsServer:
    def __init__(self, folder, config=""):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url, self.data, self.process = f"nats://127.0.0.1:{self.port}", folder / "data", None
        folder.mkdir()
        (folder / "nats.conf").write_text(config)
        self._command = [program("nats-server"), "-c", folder / "nats.conf", "-a", "127.0.0.1", "-p", str(self.port)]

    def start(self, jetstream=True):
        flags = ["-js", "-sd", self.data] if jetstream else []
        self.process = subprocess.Popen([*self._command, *flags], stderr=subprocess.DEVNULL)
        eventually(self._answers)
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, "nats-server has exited"
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=5) as connection:
                return connection.recv(4) == b"INFO"
        except OSError:
            return False
