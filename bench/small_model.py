"""The 135M model against Ollama and against our own speculation off, and the memory that it takes."""

from bench.figures import ROUNDS, Figure, alternate
from bench.ollama import ollama
from bench.servers import MB, SMALL, default_stack, peak_mb, throughput

# Workload, clients, requests, and the target against Ollama.
WORK = [("chat", 16, 32, 1.6), ("chat", 1, 6, 1.0), ("prefix", 8, 16, 3.0)]


def compare(name, work, port, model, peer_port, over_off=0.95, rounds=ROUNDS):
    workload, clients, requests, target = work
    rates = alternate(
        {
            "auto": throughput(port, model, workload, clients, requests),
            "Ollama": throughput(peer_port, "peer", workload, clients, requests),
            "off": throughput(port, "off", workload, clients, requests),
        },
        rounds,
    )
    name = f"{name}, {workload}, {clients} client{'s' * (clients > 1)}"
    yield Figure(f"{name} / Ollama", rates["auto"], "tokens/s", rates["Ollama"], at_least=target)
    yield Figure(f"{name} / speculation off", rates["auto"], "tokens/s", rates["off"], at_least=over_off)


def figures():
    with default_stack() as stack, ollama(SMALL) as peer_port:
        api = stack.api()
        worker = stack.worker(SMALL, engine="auto", served_name="auto")
        stack.worker(SMALL, engine="auto", served_name="off", speculation="off")
        for work in WORK:
            yield from compare("135M", work, api.port, "auto", peer_port, rounds=7)
        details = next(each for each in api.http.get("/v1/workers").json()["data"] if each["model"] == "auto")[
            "details"
        ]
        yield Figure("API, peak memory", peak_mb(api), "MB", at_most=150)
        allowed = round((details["weights_bytes"] + details["cache_bytes"]) / MB + 700)
        yield Figure("worker, peak memory", peak_mb(worker), "MB", at_most=allowed)
