"""Where nodes meet. The other machines are made up, and nothing is sent to them."""

import socket

import pytest

from erniekit import ConfigError
from erniekit.training.parallel import launcher

NAMES = {"first": "10.0.0.1", "debian": "127.0.1.1", "localhost": "127.0.0.1"}


@pytest.fixture
def meet(monkeypatch):
    def resolve(name):
        if name[0].isdigit():
            return name
        if name not in NAMES:
            raise socket.gaierror
        return NAMES[name]

    def meet(master, node, *own):
        addresses = {"127.0.0.1": "lo"} | {address: f"eth{n}" for n, address in enumerate(own)}
        monkeypatch.setattr(launcher, "_local_addresses", lambda: addresses)
        monkeypatch.setattr(launcher, "_address_towards", lambda _: own[0])
        return launcher.find_rendezvous(master, node)

    monkeypatch.setattr(socket, "gethostbyname", resolve)
    return meet


def test_node_0_is_told_its_own_address_as_master_and_as_host(meet):
    on_second_interface = meet("first:90", 0, "192.168.0.9", "10.0.0.1")
    assert on_second_interface == ("10.0.0.1:90", "10.0.0.1", None)
    assert on_second_interface.interface == "eth1"
    assert meet("debian:90", 0, "10.0.0.1") == ("10.0.0.1:90", "10.0.0.1", None)
    assert meet("localhost:90", 0, "10.0.0.1") == ("127.0.0.1:90", "127.0.0.1", None)
    behind_a_forward = meet("first:90", 0, "172.17.0.2")
    assert behind_a_forward[:2] == ("172.17.0.2:90", "172.17.0.2")
    assert "wait for ever" in behind_a_forward.warning


def test_another_node_offers_the_address_that_faces_node_0(meet):
    assert meet("first:90", 1, "10.0.0.2") == ("10.0.0.1:90", "10.0.0.2", None)


@pytest.mark.parametrize(
    ("master", "cause"),
    [("frist:90", "no host 'frist'"), ("debian:90", "10.0.0.1, 10.1.0.1"), ("first:70000", "port")],
)
def test_a_master_that_cannot_work_is_refused(meet, master, cause):
    with pytest.raises(ConfigError, match=cause):
        meet(master, 0, "10.0.0.1", "10.1.0.1")
