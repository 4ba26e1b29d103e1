"""For tests that give the gateway URLs: even with its own guard broken, it could reach only loopback."""

import ipaddress
import socket

import pytest


@pytest.fixture
def only_loopback(monkeypatch):
    """No name is looked up, and a connection to anywhere else fails the test without being made."""
    connect, look_up, strays = socket.socket.connect, socket.getaddrinfo, []

    def guarded_connect(self, address):
        if self.family != socket.AF_UNIX and not is_loopback(address[0]):
            strays.append(address)
            raise ConnectionRefusedError
        return connect(self, address)

    def guarded_look_up(host, *arguments, **options):
        if not is_loopback(host):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket.socket, "connect", guarded_connect)
    monkeypatch.setattr(socket, "getaddrinfo", guarded_look_up)
    yield
    assert not strays


def is_loopback(host):
    try:
        return ipaddress.ip_address(host.decode() if isinstance(host, bytes) else host).is_loopback
    except ValueError:
        return False
