"""Writes the files that a server and its sites need, in one folder with an installer for each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.launch.keys import KeyFolder, check_site_name, write_new

CONFIG_FOLDER, STATE_FOLDER = "/etc/fedmoo", "/var/lib/fedmoo"
LINK_FILE, SITE_FILE = "link.toml", "site.toml"
_SUPERLINK_PORT = 8000
# A unit, a script and nginx all take such a path without quoting.
_PLAIN_PATH = re.compile(r"(/[A-Za-z0-9_.+-]+)+")

_UNIT = """\
[Unit]
Description=Flower {role} for fedmoo
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0

[Service]
User=fedmoo
StateDirectory=fedmoo
WorkingDirectory={state}
Environment=PATH={programs}:/usr/bin:/bin HOME={state}
Environment=FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
Environment=FLWR_SUPEREXEC_TASK_POLL_INTERVAL=0.1
{before}ExecStart={command}
# After a crash, the SuperLink refuses a site for as long as it counts the old process as online.
Restart=always
RestartSec=10
UMask=0077
NoNewPrivileges=true
ProtectSystem=strict
PrivateTmp=true

[Install]
WantedBy=multi-user.target
"""
_GPU_FILES = """\
# CUDA makes NVIDIA's device files by a setuid program, which NoNewPrivileges forbids.
ExecStartPre=-+/usr/bin/nvidia-smi -L
ExecStartPre=-+/usr/bin/nvidia-modprobe -u -c 0
"""
_PROXY = """\
# The SuperLink's own port also serves its control API, without authentication.
server {{
    listen {port} ssl;{also}
    server_name {host};
    ssl_certificate {config}/server.crt;
    ssl_certificate_key {config}/server.key;
    ssl_protocols TLSv1.2 TLSv1.3;
    server_tokens off;
    client_max_body_size 100m;
    location /v1/fleet/ {{ proxy_pass https://127.0.0.1:{superlink}; }}
    location / {{ return 404; }}
}}
"""
_INSTALL = """\
#!/bin/sh
# Run as root. Files of the same names are replaced, and kept as NAME~.
set -eu
cd "$(dirname "$0")"
export FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
config="${{DESTDIR:-}}{config}"
id fedmoo >/dev/null 2>&1 || useradd --system --user-group --home-dir {state} fedmoo
find config -type f | while IFS= read -r file; do
    install -D -b -m 600 "$file" "$config/${{file#config/}}"
done
chown -R root:fedmoo "$config"
chmod -R u=rwX,g=rX,o= "$config"
install -D -b -m 644 {unit} "${{DESTDIR:-}}/etc/systemd/system/{unit}"
systemctl daemon-reload
"""
_SERVER_STEPS = """\
install -D -b -m 644 fedmoo.conf "${{DESTDIR:-}}/etc/nginx/conf.d/fedmoo.conf"
systemctl enable --now {unit}
# Only for a new certificate, since a restart ends the run that is going on.
[ ! -e "$config/server.crt~" ] || cmp -s "$config/server.crt" "$config/server.crt~" ||
    systemctl restart {unit}
systemctl reload-or-restart nginx
export FLWR_HOME="$config/flwr"
for _ in $(seq 30); do
    {venv}/bin/flwr supernode list >/dev/null 2>&1 && break
    sleep 1
done
for key in config/sites/*.pub; do
    name=$(basename "$key" .pub)
    {venv}/bin/flwr supernode register "$key" --name "$name" ||
        echo "$name was not registered now. It may have been before: see flwr supernode list."
done
{venv}/bin/fedmoo check-server --folder "$config"
"""
_PINNING = """\
mkdir -p -m 755 "$config/pinned"
ln -sf {venv}/bin/fedmoo-pinned-clientapp "$config/pinned/flwr-clientapp"
"""
_SITE_STEPS = """\
runuser -u fedmoo -- {venv}/bin/fedmoo check-site --folder "$config" "$@"
systemctl enable {unit}
systemctl restart {unit}
"""

_Files = dict[str, str]


@dataclass(frozen=True)
class Deployment:
    """`venv` is where every machine has fedmoo installed."""

    host: str
    port: int
    venv: str
    is_pinned: bool

    def write(self, folder: Path, sites: Sequence[str]) -> list[Path]:
        """Return the new files. Another call adds sites, and no call overwrites anything."""
        if not _PLAIN_PATH.fullmatch(self.venv):
            problem = "is not an absolute path of plain letters, digits and . _ + -"
            raise FedmooError(f"--venv {self.venv!r} {problem}. Example: /opt/fedmoo/.venv")
        if self.port == _SUPERLINK_PORT:
            raise FedmooError(f"--port {self.port} is the SuperLink's own. Example: 443")
        if not (isinstance(self.port, int) and 0 < self.port < 2**16):
            raise FedmooError(f"--port {self.port!r} is not a number from 1 to 65535. Example: 443")
        keys = KeyFolder(folder / "keys")
        # The installer registers each of these under its file's name.
        for public_key in keys.path.glob("sites/*.pub"):
            check_site_name(public_key.stem)
        written = keys.complete([self.host], sites)
        try:
            files = {folder / "server" / name: text for name, text in self._server(keys).items()}
            for site in sites:
                own = self._site(keys, site)
                files |= {folder / "sites" / site / name: text for name, text in own.items()}
            for path, text in files.items():
                if path.exists() and path.name != SITE_FILE and path.read_bytes() != text.encode():
                    raise FedmooError(
                        f"{path} is not what these options and keys give. Repeat the earlier "
                        f"options, or move {folder / 'server'} and {folder / 'sites'} away."
                    )
            missing = [path for path in files if not path.exists()]
            for path in missing:
                write_new(path, files[path].encode())
        except OSError as error:
            raise FedmooError(f"Cannot use {error.filename}: {error.strerror}.") from None
        return written + missing

    def _server(self, keys: KeyFolder) -> _Files:
        command = (
            "python -P -m fedmoo_app.launch.eager_superlink",
            f"--host 127.0.0.1 --port {_SUPERLINK_PORT}",
            f"--ssl-ca-certfile {CONFIG_FOLDER}/ca.crt --ssl-certfile {CONFIG_FOLDER}/server.crt",
            f"--ssl-keyfile {CONFIG_FOLDER}/server.key --enable-supernode-auth",
            f"--database {STATE_FOLDER}/superlink.db --disable-runtime-dependency-installation",
        )
        connection = {
            "address": f"127.0.0.1:{_SUPERLINK_PORT}",
            "root-certificates": f"{CONFIG_FOLDER}/ca.crt",
        }
        proxy = _PROXY.format(
            host=self.host,
            port=self.port,
            also=f"\n    listen [::]:{self.port} ssl;" * (":" in self.host),
            config=CONFIG_FOLDER,
            superlink=_SUPERLINK_PORT,
        )
        copied = [keys.certificate, keys.server_key, *sorted(keys.path.glob("sites/*.pub"))]
        return self._side("SuperLink", command, _SERVER_STEPS, keys, copied) | {
            "fedmoo.conf": proxy,
            "config/flwr/config.toml": tomli_w.dumps(
                {"superlink": {"default": "sites", "sites": connection}}
            ),
        }

    def _site(self, keys: KeyFolder, site: str) -> _Files:
        """A site that made its own key has it already."""
        command = (
            "python -P -m fedmoo_app.launch.eager_supernode",
            f"--superlink {self._address} --host 127.0.0.1 --port 9094",
            f"--root-certificates {CONFIG_FOLDER}/ca.crt --node-config {CONFIG_FOLDER}/{SITE_FILE}",
            f"--auth-supernode-private-key {CONFIG_FOLDER}/sites/{site}.key",
        )
        steps = _PINNING * self.is_pinned + _SITE_STEPS
        copied = list(filter(Path.exists, [keys.site_key(site)]))
        config = tomli_w.dumps({"name": site, "data-path": f"/srv/fedmoo/{site}.csv"})
        return self._side("SuperNode", command, steps, keys, copied) | {
            f"config/{SITE_FILE}": config
        }

    def _side(
        self, role: str, command: Sequence[str], steps: str, keys: KeyFolder, copied: list[Path]
    ) -> _Files:
        unit, programs = f"fedmoo-{role.lower()}.service", f"{self.venv}/bin"
        names = {"config": CONFIG_FOLDER, "state": STATE_FOLDER, "venv": self.venv, "unit": unit}
        pinned = f"{CONFIG_FOLDER}/pinned:" * (self.is_pinned and role == "SuperNode")
        start = f"{programs}/" + " \\\n    ".join(command)
        own = {"role": role, "before": _GPU_FILES * (role == "SuperNode"), "command": start}
        return {
            unit: _UNIT.format(programs=pinned + programs, **own, **names),
            "install.sh": (_INSTALL + steps).format(**names),
            f"config/{LINK_FILE}": tomli_w.dumps({"format": 1, "address": self._address}),
            **{
                f"config/{path.relative_to(keys.path)}": path.read_text(encoding="utf-8")
                for path in (keys.authority, *copied)
            },
        }

    @property
    def _address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
