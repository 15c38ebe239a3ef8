"""A server and sites, each in a network namespace of its own, on a network that can misbehave.

It needs root, and Debian's iproute2, nftables, vde-switch and vde-wirefilter.
"""

import contextlib
import os
import subprocess
import time
from pathlib import Path

from fedmoo_app.launch.superlink import supervised

SERVER_ADDRESS = "10.78.0.1"


class Network:
    """Hosts are numbered, the server 1. Nothing connects them with the machine's own network."""

    def __init__(self, stack: contextlib.ExitStack, folder: Path, hosts: range, delay: str) -> None:
        """`delay` is wirefilter's, in ms each way; it acts on the server's link."""
        self._stack = stack
        self._add("hub")
        self.run("hub", "ip link add sites up type bridge")
        self.run("hub", "ip link add far up type bridge")
        for host in (1, *hosts):
            self._add(host)
            bridge = "far" if host == 1 else "sites"
            self.run("hub", f"ip link add h{host} type veth peer eth0 netns {self._name(host)}")
            self.run("hub", f"ip link set h{host} master {bridge} up")
            self.run(host, f"ip address add 10.78.0.{host}/24 dev eth0")
            self.run(host, "ip link set eth0 up")
        self._delay(folder, delay)

    def on(self, host: int | str, *command: str) -> list[str]:
        return ["ip", "netns", "exec", self._name(host), *command]

    def run(self, host: int | str, command: str) -> None:
        subprocess.run(self.on(host, *command.split()), check=True)

    def lose(self, host: int, percent: int) -> None:
        """Of its packets, each way; 100 is a partition."""
        rule = f"oifname eth0 numgen random mod 100 <= {percent - 1} drop"
        chains = [
            f"chain {hook} {{ type filter hook {hook} priority 0; {own}; }}"
            for hook, own in (("output", rule), ("input", rule.replace("oif", "iif")))
        ]
        rules = "flush ruleset\ntable inet faults {\n" + "\n".join(chains) + "\n}\n"
        subprocess.run(self.on(host, "nft", "-f", "-"), input=rules, text=True, check=True)

    def _name(self, host: int | str) -> str:
        return f"fedmoo-{os.getpid()}-{host}"

    def _add(self, host: int | str) -> None:
        subprocess.run(["ip", "netns", "add", self._name(host)], check=True)
        self._stack.callback(self._remove, self._name(host))
        self.run(host, "ip link set lo up")

    def _remove(self, name: str) -> None:
        left = subprocess.check_output(["ip", "netns", "pids", name], text=True).split()
        subprocess.run(["ip", "netns", "delete", name], check=True)
        assert not left, f"Processes {left} were left in {name}."

    def _delay(self, folder: Path, delay: str) -> None:
        """Not every kernel has netem."""
        for tap, bridge in (("a", "far"), ("b", "sites")):
            self.run("hub", f"ip tuntap add tap{tap} mode tap")
            self.run("hub", f"ip link set tap{tap} master {bridge} up")
        for program in (
            "vde_switch --hub --tap tapa --sock wire",
            f"wirefilter -v wire:tap://tapb -d {delay}",
        ):
            command = self.on(
                "hub", "sh", "-c", f"sleep infinity | {program}".replace("wire:", "./wire:")
            )
            self._stack.enter_context(supervised(command, os.environ, folder, subprocess.DEVNULL))
            time.sleep(1)
