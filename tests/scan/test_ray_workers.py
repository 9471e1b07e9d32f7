"""The Ray worker pool, on a local cluster of two nodes."""

import os
import signal

import pytest
from fixtures.tags import register_two_bases
from pydantic import SecretStr

from scanner.scan.scanner import run_scan
from scanner.settings import load_settings

# Ray reads this at import, and then binds only to loopback.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
ray = pytest.importorskip("ray")


@pytest.fixture
def cluster(monkeypatch):
    from ray.cluster_utils import Cluster

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    node = {"num_cpus": 1, "object_store_memory": 2**27}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    cluster.add_node(**node)
    yield cluster
    cluster.shutdown()


def test_two_nodes_match_local_results_after_worker_is_killed(
    tiny_mark, tiny_model, hub, cluster, tmp_path, monkeypatch
):
    from scanner.workers.ray import RayWorkerPool

    monkeypatch.setattr("scanner.scan.scanner.FETCH_BATCH_SIZE", 4)
    node_ids = []
    start_job = RayWorkerPool.start_job

    def kill_worker_at_third_job(self, base, requests):
        actor = self._actors[base.fingerprint]
        secrets = {name for name, value in self._settings if isinstance(value, SecretStr)}
        assert secrets == {"hub_token"}, "actors get these settings"
        node_ids.append(
            ray.get(actor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id()))
        )
        if len(node_ids) == 3:
            actor.__ray_call__.remote(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        return start_job(self, base, requests)

    monkeypatch.setattr(RayWorkerPool, "start_job", kill_worker_at_third_job)

    def get_verdicts(home, **options):
        settings = load_settings(home=home, precision="float32", **options)
        results = []
        register_two_bases(tiny_mark, tiny_model, hub, settings)
        assert run_scan(settings, None, results.append).pending_count == 0
        return {
            result.location.repo: (
                result.verdict,
                result.finding.operation,
                round(result.finding.log10_p, 1),
            )
            for result in results
        }

    local_verdicts = get_verdicts(tmp_path / "local")
    secrets = dict.fromkeys(("hub_token", "smtp_password", "endpoint_key", "token"), "x")
    assert get_verdicts(tmp_path / "ray", ray_address=cluster.address, **secrets) == local_verdicts
    assert len(set(node_ids)) == 2 and local_verdicts["thief/one"][:2] == ("match", "negation")
