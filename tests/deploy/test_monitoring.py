"""The shipped scrape config, alert rules and dashboard, in a real Prometheus."""

import json
import re
from contextlib import suppress

import httpx
import pytest
import yaml

from tests.support.fleet import ADMIN_KEY
from tests.support.processes import ROOT, Process, free_port, wait_until
from tests.support.programs import conda_program
from tests.support.stack import Stack

pytestmark = pytest.mark.deploy

MONITORING = ROOT / "monitoring"
DASHBOARD = json.loads((MONITORING / "grafana/dashboards/tokenspool.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
ALERTS = (MONITORING / "alerts.yml").read_text()


class Prometheus(Process):
    """Runs the shipped files with only their addresses and their times changed."""

    def __init__(self, folder, apis):
        config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "500ms"}
        (job,) = config["scrape_configs"]
        job["static_configs"] = [{"targets": [f"127.0.0.1:{api.port}" for api in apis]}]
        job["authorization"]["credentials_file"] = str(folder / "metrics_key")
        (folder / "metrics_key").write_text("the-metrics-key\n")
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        (folder / "alerts.yml").write_text(re.sub(r"for: \w+", "for: 0s", ALERTS).replace("> 300", "> 1"))
        address = f"127.0.0.1:{free_port()}"
        self.http = httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False, timeout=60)
        super().__init__(
            [conda_program("prometheus", "prometheus"), f"--web.listen-address={address}"], folder / "p.log"
        )
        self.wait_for(self._scrapes_all, "every API is scraped")

    def _scrapes_all(self):
        with suppress(httpx.HTTPError):
            return self.values("count(up == 1)") == [2]

    def values(self, query):
        query = query.replace("$model", ".+").replace("$__rate_interval", "5m")
        reply = self.http.get("/query", params={"query": query}).raise_for_status().json()
        return [float(series["value"][1]) for series in reply["data"]["result"]]

    def firing(self):
        return {alert["labels"]["alertname"]: alert for alert in self.http.get("/alerts").json()["data"]["alerts"]}

    def close(self):
        self.http.close()
        super().close()


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """Two API processes, both scraped."""
    folder = tmp_path_factory.mktemp("monitoring")
    (folder / "pynvml.py").write_text((ROOT / "tests/worker/runtime/fake_nvml.py").read_text())
    with Stack(folder) as stack:
        worker = stack.worker(wait=False, env={"PYTHONPATH": f"{folder}:{ROOT}", "CUDA_VISIBLE_DEVICES": "0"})
        settings = {"api_keys": "k", "key": ADMIN_KEY, "admin_key": ADMIN_KEY, "metrics_key": "the-metrics-key"}
        apis = [stack.api(wait=False, models="idle", default_model="scripted", **settings) for _ in range(2)]
        worker.wait_ready()
        yield stack, worker, apis[0], stack.adopt(Prometheus(folder, [api.wait_ready() for api in apis]))


def test_every_dashboard_query_has_data_and_counts_no_process_twice(watched):
    *_, api, prometheus = watched
    api.run()
    for query in QUERIES:
        wait_until(lambda query=query: prometheus.values(query), what=query, interval=0.2)
    ready, gpus = (next(p for p in DASHBOARD["panels"] if p["title"] == title) for title in ("Ready workers", "GPUs"))
    assert prometheus.values(ready["targets"][0]["expr"]) == [1]
    assert [prometheus.values(target["expr"]) for target in gpus["targets"]] == [[0.4], [0.25]]
    wait_until(lambda: prometheus.values("tokenspool_completion_tokens_total{model='scripted'}") == [20, 20])


def test_every_alert_fires_on_its_fault(watched):
    stack, worker, api, prometheus = watched
    fired = {}

    def fires(*names, meanwhile=lambda: None):
        def all_fired():
            meanwhile()
            fired.update(prometheus.firing())
            return {f"Tokenspool{name}" for name in names} <= fired.keys()

        wait_until(all_fired, what=names, interval=0.2)

    assert prometheus.firing().keys() <= {"TokenspoolDown"}
    api.submit(model="idle")
    api.run("[fail:1]")
    api.submit("[pace:0.1][kill:3]")
    worker.wait()
    fires("NoWorker", "QueueStuck", "JobsFailing", "Failovers")
    stack.redis.client.config_set("maxmemory", int(stack.redis.client.info("memory")["used_memory"] * 1.1))
    fires("RedisFilling", "ServerErrors", meanwhile=lambda: api.http.post("/v1/jobs", json={"prompt": "go"}))
    stack.redis.kill()
    wait_until(lambda: "TokenspoolDown" in prometheus.firing(), interval=0.2)
    fires("Down")
    assert fired.keys() == set(re.findall(r"alert: (\w+)", ALERTS))
    assert not [alert for alert in fired.values() if re.search("{{|error expanding", alert["annotations"]["summary"])]
