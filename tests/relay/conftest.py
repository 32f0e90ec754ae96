import pytest
from nats_server import NatsServer

import eventsink as es


@pytest.fixture
def make_server(tmp_path):
    servers = []

    def make(config=""):
        servers.append(NatsServer(tmp_path / f"nats-{len(servers)}", config))
        return servers[-1]

    yield make
    for server in servers:
        server.kill()


@pytest.fixture
def server(make_server):
    return make_server().start()


@pytest.fixture
def host(tmp_path):
    return es.EventStore(tmp_path / "host")
