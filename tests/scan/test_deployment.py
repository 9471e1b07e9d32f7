"""The deployment files agree with the package and with the services that read them."""

import re
import tomllib
from ipaddress import ip_address, ip_network
from itertools import chain
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]


def test_image_installs_bitsandbytes_and_the_ray_agent():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.search(r"/source\[(.*?)\]", (ROOT / "deploy/Dockerfile").read_text())[1]
    requirements = chain(*(project["optional-dependencies"][name] for name in extras.split(",")))
    packages = {re.split("[<>=]", requirement)[0] for requirement in requirements}
    assert packages == {"bitsandbytes", "ray[default]"}


def test_ray_cluster_has_the_locked_version_and_probes_the_agent():
    documents = yaml.safe_load_all((ROOT / "deploy/kuberay.yaml").read_text())
    (spec,) = (document["spec"] for document in documents if document["kind"] == "RayCluster")
    assert f"ray=={spec.get('rayVersion')}" in (ROOT / "requirements.lock").read_text().split()
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        container = group["template"]["spec"]["containers"][0]
        for probe in ("livenessProbe", "readinessProbe"):
            assert container[probe]["httpGet"] == {"path": "/api/healthz", "port": 52365}


def test_compose_portal_trusts_forwarded_headers_from_the_gateway_alone():
    compose = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())
    variable = compose["services"]["portal"]["environment"].get("FORWARDED_ALLOW_IPS")
    assert variable is not None
    (network,) = compose["networks"]["default"]["ipam"]["config"]
    assert variable == f"${{FORWARDED_ALLOW_IPS:-{network['gateway']}}}"
    assert ip_address(network["gateway"]) in ip_network(network["subnet"])
