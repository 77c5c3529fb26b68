import json
import subprocess
import sys
from types import ModuleType

import pytest

from tests.support.fake_gpu import plug_in
from tests.support.processes import ROOT
from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.registry import choose_engine, load_model, select_engine


def chosen(model, **settings):
    return choose_engine(ModelSettings(model=str(model), **settings))


@pytest.fixture
def vllm_and_a_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", ModuleType("vllm"))
    plug_in(monkeypatch)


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
    plug_in(monkeypatch, cards=[])
    assert chosen(tiny) == "transformers"


def selected(model, **settings):
    return select_engine(ModelSettings(model=str(model), **settings))


def test_a_gpu_behind_an_old_driver_is_a_warning_unless_the_cpu_was_asked_for(vllm_and_a_gpu, tiny, monkeypatch):
    assert selected(tiny).warnings == ()
    plug_in(monkeypatch, driver="550.54.15")
    for engine in ("auto", "transformers"):
        selection = selected(tiny, engine=engine)
        assert selection.engine == "transformers"
        assert "Upgrade the NVIDIA driver" in selection.warnings[0]
        assert selected(tiny, engine=engine, device="cpu").warnings == ()


def test_the_eager_engine_on_a_gpu_is_a_warning_unless_it_was_asked_for(tiny, monkeypatch):
    plug_in(monkeypatch)
    selection = selected(tiny)
    assert (selection.engine, selection.reason) == ("transformers", "vLLM is not installed")
    assert "no CUDA graphs" in selection.warnings[0]
    assert "[vllm]" in selection.warnings[0]
    assert selected(tiny, engine="transformers").warnings == ()


@pytest.mark.parametrize(
    ("settings", "engine", "reason"),
    [
        ({"quantize": "hqq:4"}, "transformers", "--quantize hqq:4"),
        ({"quantize": "fp8:8"}, "vllm", "there is a GPU"),
        ({"draft_confidence": 0.5}, "transformers", "--draft-confidence 0.5"),
        ({"engine_option": {"device_map": "auto"}}, "transformers", "device_map"),
        ({"shared_gpu": True}, "transformers", "share the GPU"),
        ({"shared_gpu": True, "engine_option": {"gpu-memory-utilization": 0.4}}, "vllm", "there is a GPU"),
    ],
    ids=str,
)
def test_vllm_is_passed_over_for_settings_that_it_cannot_honour(vllm_and_a_gpu, tiny, settings, engine, reason):
    selection = selected(tiny, **settings)
    assert selection.engine == engine
    assert reason in selection.reason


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
