"""What `fedmoo federation` and its sibling commands do without starting Flower."""

import contextlib
import runpy
import stat
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.x509 import verification
from flwr.cli.build import build_fab_from_disk
from typer.testing import CliRunner

from fedmoo_app import client_app, server_app
from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.cli.main import app
from fedmoo_app.client.site.site import Site
from fedmoo_app.data.loading import load_dataset
from fedmoo_app.launch import sites_engine
from fedmoo_app.launch.keys import KeyFolder
from fedmoo_app.launch.local_sites import described_site, split_into_sites
from fedmoo_app.runs.data_settings import data_settings
from fedmoo_app.settings import parse_settings


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def verify(keys, host):
    authority, server = (
        x509.load_pem_x509_certificate(path.read_bytes())
        for path in (keys.authority, keys.certificate)
    )
    policy = verification.PolicyBuilder().store(verification.Store([authority]))
    policy.build_server_verifier(x509.DNSName(host)).verify(server, [])


def test_keys_are_private_valid_and_never_overwritten(tmp_path):
    keys = KeyFolder(tmp_path / "keys")
    command = ["federation-keys", str(keys.path), "--host", "link.example.org", "--site", "north"]
    assert CliRunner().invoke(app, command).output.count("Wrote") == 6
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in keys.path.rglob("*.key")}
    assert modes == {"ca.key": 0o600, "server.key": 0o600, "north.key": 0o600}
    verify(keys, "link.example.org")
    with pytest.raises(verification.VerificationError):
        verify(keys, "other.example.org")
    private = serialization.load_ssh_private_key(keys.site_key("north").read_bytes(), None)
    public = serialization.load_ssh_public_key(keys.public_key("north").read_bytes())
    assert private.public_key() == public and public.curve.name == "secp256r1"

    before = contents(keys.path)
    assert CliRunner().invoke(app, [*command, "--site", "south"]).output.count("Wrote") == 2
    assert before.items() < contents(keys.path).items()


def test_a_new_host_needs_a_new_certificate_from_the_same_authority(tmp_path):
    keys = KeyFolder(tmp_path)
    keys.complete(["old.example.org"], [])
    with pytest.raises(FedmooError, match="is not valid for new"):
        keys.complete(["new.example.org"], [])
    keys.certificate.unlink()
    with pytest.raises(FedmooError, match=r"but no server\.crt"):
        keys.complete(["new.example.org"], [])
    keys.server_key.unlink()
    assert keys.complete(["new.example.org"], []) == [keys.server_key, keys.certificate]
    verify(keys, "new.example.org")


@pytest.mark.parametrize(
    ("host", "site", "message"),
    [
        ("link.example.org:443", "north", "not a host name"),
        ("link", "../north", "cannot name a key"),
    ],
)
def test_bad_names_write_nothing(tmp_path, host, site, message):
    with pytest.raises(FedmooError, match=message):
        KeyFolder(tmp_path).complete([host], [site])
    assert contents(tmp_path) == {}


def test_a_site_is_a_path_or_node_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("year=2020.csv").touch()
    assert described_site("year=2020.csv").name == "year=2020"
    site = described_site("name='St Mary' data-path=ward.csv price=0.5")
    assert (site.name, site.data_path, site.price) == ("St Mary", str(tmp_path / "ward.csv"), 0.5)


def test_a_split_gives_each_sample_to_one_site(tmp_path):
    config = {"partition": "labels:0,1/2,3,4/5,6,7,8,9", "objectives": "focal:2/cross-entropy"}
    settings, sites = split_into_sites(
        parse_settings({**config, "priorities": "1/3"}), 3, tmp_path / "data"
    )
    assert [(site.objective, site.priority) for site in sites] == [
        ("focal:2", 1),
        ("cross-entropy", 3),
        ("focal:2", 1),
    ]
    parts, whole = (
        [Site(data_settings(settings), site).dataset for site in sites],
        load_dataset("digits"),
    )
    assert ["".join(part.class_names) for part in parts] == ["01", "234", "56789"]
    assert {part.input_shape for part in parts} == {whole.input_shape}
    for split in ("x_train", "x_test"):
        samples = [each.tobytes() for part in parts for each in getattr(part, split)]
        assert sorted(samples) == sorted(each.tobytes() for each in getattr(whole, split))


@pytest.mark.parametrize(
    ("config", "descriptions", "count", "message"),
    [
        ({}, [], 0, "Give either --site"),
        ({}, ["a.csv"], 2, "Give either --site"),
        ({"sites": 2}, [], 2, "--site or --sites gives the sites"),
        ({"n-ac": 3}, [], 2, "n-ac=3"),
        ({"selector": "filfl", "n-ac": 2, "n-sc": 2}, [], 2, "with sites it has none"),
        ({}, ["absent.csv"], 0, "Site 'absent' cannot take part.*there is no"),
        ({}, ["bad.csv"], 0, "Site 'bad' cannot take part.*Smith"),
        ({"priorities": "2/1"}, ["digits.npz"], 0, "a site sets `priority`"),
        ({}, ["digits.npz", "digits.npz"], 0, "2 sites are named 'digits'"),
        ({}, ["name=north bad.csv"], 0, "'bad.csv' is not KEY=VALUE"),
        ({}, ["name='north"], 0, "No closing quotation"),
        ({}, ["data-path=bad.csv prize=1"], 0, "prize is no node-config key"),
    ],
)
def test_bad_input_stops_before_flower_starts(
    tmp_path, monkeypatch, config, descriptions, count, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(sites_engine, "local_federation")
    rows = [f"{n / 3 or 'Smith'},{n % 2}" for n in range(20)]
    Path("bad.csv").write_text("\n".join(["dose,label", *rows]))
    np.savez("digits.npz", x_train=np.eye(20), y_train=np.arange(20) % 2)
    with pytest.raises(FedmooError, match=message):
        sites_engine.run_federation(parse_settings(config), descriptions, count, print)


def test_a_split_federation_resumes_and_leaves_no_copies(
    make_grid, on_grid, small, tmp_path, tmp_path_factory, monkeypatch
):
    @contextlib.contextmanager
    def fake_federation(scratch, directory, sites):
        configs = [site.model_dump(by_alias=True, exclude_none=True) for site in sites]
        yield SimpleNamespace(address="", grid=make_grid(configs))

    def fake_run(superlink, app, arguments, log, counts):
        project = tomllib.loads((app / "pyproject.toml").read_text())
        return on_grid(superlink.grid, project["tool"]["flwr"]["app"]["config"]).summary

    monkeypatch.setattr(sites_engine, "local_federation", fake_federation)
    monkeypatch.setattr(sites_engine, "stream_run", fake_run)
    # Other workers write into the shared cache meanwhile.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))

    def run(**config):
        settings = parse_settings({**small, "n-ac": 3, "n-sc": 2, **config})
        return sites_engine.run_federation(settings, [], 3, print)["weights_sha256"]

    unbroken, cached = run(), contents(locations.cache())
    folder = {"output-dir": str(tmp_path), "resume": True}
    assert run(**folder, **{"num-server-rounds": 1}) != unbroken
    assert run(**folder) == unbroken
    assert contents(locations.cache()) == cached


def test_a_thin_app_has_the_settings_and_runs_the_installed_code(tmp_path):
    command = ["federation-app", str(tmp_path / "app"), "sites=north,south", "codec=lattice"]
    assert CliRunner().invoke(app, command).exit_code == 0
    written = tomllib.loads((tmp_path / "app/pyproject.toml").read_text())["tool"]["flwr"]["app"]
    expected = parse_settings({"sites": "north,south", "codec": "lattice"})
    assert parse_settings(written["config"]) == expected
    for component, module in (("serverapp", server_app), ("clientapp", client_app)):
        name, attribute = written["components"][component].split(":")
        assert runpy.run_path(str(tmp_path / "app" / f"{name}.py"))[attribute] is module.app
    assert len(build_fab_from_disk(tmp_path / "app")) < 5000

    before = contents(tmp_path)
    assert "is not empty" in str(CliRunner().invoke(app, command).exception)
    assert contents(tmp_path) == before
