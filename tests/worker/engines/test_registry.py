import json
import subprocess
import sys
from types import ModuleType

import pytest
import torch

from tests.support.processes import ROOT
from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.registry import choose_engine, load_model


def chosen(model, **settings):
    return choose_engine(ModelSettings(model=str(model), **settings))


@pytest.fixture
def vllm_and_a_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", ModuleType("vllm"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


@pytest.mark.parametrize("model", ["model.gguf", "org/repo:Model-Q4_K_M.GGUF"])
def test_gguf_goes_to_llama_server(model):
    assert chosen(model) == "llama-server"


def test_a_folder_of_gguf_files_goes_to_llama_server_even_with_a_config(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    (tmp_path / "config.json").write_text("{}")
    assert chosen(tmp_path) == "llama-server"


def test_vllm_is_chosen_only_with_a_gpu_to_use(vllm_and_a_gpu, tiny, monkeypatch):
    assert chosen(tiny) == "vllm"
    assert chosen(tiny, device="cpu") == "transformers"
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert chosen(tiny) == "transformers"


def test_an_encoder_stays_on_transformers(vllm_and_a_gpu, tmp_path):
    config = {"model_type": "bert", "architectures": ["BertForSequenceClassification"], "id2label": {"0": "score"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert chosen(tmp_path) == "transformers"


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        ("vlm", "There is no engine 'vlm'. Use auto, transformers, vllm"),
        ("vllm", r"pip install .*\[vllm\]"),
        ("exllamav2", r"pip install .*\[exllamav2\]"),
        ("no_such_module:load", "No module named 'no_such_module'"),
        ("json:no_such_function", "has no function 'no_such_function'"),
        (":load", "not of the form module:function"),
        ("builtins:str", "returned a str"),
    ],
)
def test_an_engine_that_cannot_be_had_says_why(engine, message):
    with pytest.raises(StartError, match=message):
        load_model(ModelSettings(model="any", engine=engine))


def test_an_engine_of_ones_own_loads_without_torch():
    program = """
import sys
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.registry import load_model
loaded = load_model(ModelSettings(model="scripted", engine="tests.support.scripted_engine:load"))
print(loaded.info.kind, "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "generate False\n"
