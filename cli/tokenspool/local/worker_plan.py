"""Plans which workers this machine runs, and on which devices."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.worker import WorkerSettings


@dataclass(frozen=True)
class Machine:
    """A machine's cores, and its GPUs as `CUDA_VISIBLE_DEVICES` names them."""

    cores: int
    gpus: tuple[str, ...] = ()


@dataclass(frozen=True)
class Model:
    """A model to serve. `given` is what the user typed, which may name a profile; `settings` have it applied."""

    given: str
    settings: WorkerSettings


@dataclass(frozen=True)
class PlannedWorker:
    name: str
    model: Model
    gpus: tuple[str, ...]
    threads: int | None
    on_cpu: bool
    shares_gpu: bool = False


def plan_workers(models: Sequence[Model], count: int | None, machine: Machine) -> list[PlannedWorker]:
    """Assigns workers to models in turn. Without a `count`, each gets one, and more are added while GPUs are free."""
    if count and count < len(models):
        raise StartError(f"--workers {count} is too few for {len(models)} models. It counts all workers together.")
    if count is None:
        turns, free = list(models), len(machine.gpus) - sum(_gpus_wanted(model, machine) for model in models)
        while fitting := [model for model in models if 0 < _gpus_wanted(model, machine) <= free]:
            turns.append(min(fitting, key=turns.count))
            free -= _gpus_wanted(turns[-1], machine)
    else:
        turns = [models[index % len(models)] for index in range(count)]

    sharing_cpu = sum(_on_cpu(model, machine) for model in turns)
    workers: list[PlannedWorker] = []
    for index, model in enumerate(turns):
        taken = sum(len(worker.gpus) for worker in workers)
        gpus = tuple(machine.gpus[(taken + i) % len(machine.gpus)] for i in range(_gpus_wanted(model, machine)))
        on_cpu = _on_cpu(model, machine)
        split = on_cpu and sharing_cpu > 1 and model.settings.threads is None
        name = f"{'cpu' if on_cpu else 'gpu'}-{index}"
        if "name" in model.settings.model_fields_set:
            name = model.settings.name if len(turns) == 1 else f"{model.settings.name}-{index}"
        threads = max(1, machine.cores // sharing_cpu) if split else None
        workers.append(PlannedWorker(name, model, gpus, threads, on_cpu))
    users = Counter(gpu for worker in workers for gpu in worker.gpus)
    return [replace(worker, shares_gpu=any(users[gpu] > 1 for gpu in worker.gpus)) for worker in workers]


def this_machine() -> Machine:
    import psutil

    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return Machine(min(allowed, psutil.cpu_count(logical=False) or allowed), _visible_gpus())


def _on_cpu(model: Model, machine: Machine) -> bool:
    return model.settings.device == "cpu" or (model.settings.device == "auto" and not machine.gpus)


def _gpus_wanted(model: Model, machine: Machine) -> int:
    """How many GPUs are set aside for one worker. None are where the user named the device."""
    if model.settings.device not in ("auto", "cuda"):
        return 0
    wanted = 1
    for option in ("tensor_parallel_size", "pipeline_parallel_size"):
        size = model.settings.engine_option.get(option)
        wanted *= size if isinstance(size, int) and size > 0 else 1
    return min(wanted, len(machine.gpus))


def _visible_gpus() -> tuple[str, ...]:
    """The GPUs that torch can use. It is asked in a process of its own, which then frees them."""
    if not (shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()):
        return ()
    question = "from tokenspool_worker.engines.registry import usable_gpus; print('usable:', *usable_gpus())"
    answer = subprocess.run([sys.executable, "-P", "-c", question], capture_output=True, text=True).stdout
    indexes = answer.partition("usable:")[2].partition("\n")[0].split()
    named = [gpu.strip() for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu.strip()]
    return tuple(named[int(index)] if named else index for index in indexes)
