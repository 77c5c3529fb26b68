import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config, Qwen2ForCausalLM

from tests.support.vision_models import write_vision_model
from tests.worker.checkpoints.mock_hub import TOKEN
from tests.worker.engines.transformers.quantizers.running import assert_generates_like, load_engine, load_model, logits
from tokenspool.main import main
from tokenspool_shared.errors import StartError
from tokenspool_worker.engines.transformers.loading.description import weights_bytes

pytestmark = pytest.mark.engines


def quantize(model, level, output, *flags):
    return main(
        ["quantize", "--model", str(model), "--quantize", level, "--output", str(output), "--device", "cpu", *flags]
    )


@pytest.fixture(scope="module")
def tied(tiny, tmp_path_factory):
    """A bfloat16 model with biases, whose output layer is its embedding table."""
    folder = tmp_path_factory.mktemp("tied")
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
    config = Qwen2Config(vocab_size=512, hidden_size=256, intermediate_size=256, tie_word_embeddings=True, **heads)
    torch.manual_seed(0)
    model = Qwen2ForCausalLM(config)
    torch.nn.init.normal_(model.model.layers[0].self_attn.v_proj.bias, std=0.1)
    model.generation_config.eos_token_id = [2, 7]
    model.bfloat16().save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "level", ["bitsandbytes:8", "bitsandbytes:4", "quanto:8", "quanto:4", "quanto:2", "hqq:4", "hqq:3"]
)
@pytest.mark.parametrize("original", ["tiny", "tied"])
def test_a_worker_loads_the_saved_folder(request, tmp_path, original, level):
    original = request.getfixturevalue(original)
    assert quantize(original, level, tmp_path / "out") == 0
    saved, direct = load_model(tmp_path / "out"), load_model(original, quantize=level)
    torch.testing.assert_close(logits(saved), logits(direct), atol=0.02, rtol=0)
    assert weights_bytes(saved) == pytest.approx(weights_bytes(direct), rel=0.02)
    assert (tmp_path / "out/generation_config.json").read_text() == (original / "generation_config.json").read_text()
    loaded = load_engine(tmp_path / "out")
    # The other kernels would unpack the weights.
    assert (loaded.info.quantization, loaded.info.kernels) == (level.partition(":")[0], "plain")
    assert_generates_like(loaded, direct)


@pytest.mark.parametrize("level", ["bitsandbytes:4", "quanto:8", "hqq:4"])
def test_of_a_vision_checkpoint_the_text_part_is_saved(tmp_path, level):
    write_vision_model(tmp_path / "whole", "mistral3")
    (tmp_path / "whole/chat_template.jinja").unlink()
    (tmp_path / "whole/chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    assert quantize(tmp_path / "whole", level, tmp_path / "out") == 0
    loaded = load_engine(tmp_path / "out")
    assert (loaded.info.architecture, loaded.info.quantization) == ("MistralForCausalLM", level.partition(":")[0])
    assert loaded.tokenizer.chat_template == "{{ messages }}"
    assert_generates_like(loaded, load_model(tmp_path / "whole", quantize=level))


def test_our_own_format_is_never_misread(tiny, tmp_path):
    assert quantize(tiny, "hqq:4", tmp_path) == 0
    with pytest.raises(OSError, match="no file named"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(StartError, match="quantised from float32"):
        load_model(tmp_path, dtype="float16")
    file = tmp_path / "quantized.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if "up_proj.W_q" not in name}, file)
    with pytest.raises(StartError, match=r"lacks .*up_proj"):
        load_model(tmp_path)


def test_a_pushed_model_is_private_and_loads_by_its_id(tiny, tmp_path, hub, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert quantize(tiny, "hqq:4", tmp_path / "out", "--push-to-hub", "me/small") == 0
    assert quantize(tiny, "hqq:4", tmp_path / "open", "--push-to-hub", "me/open", "--public") == 0
    assert hub.private == {"me/small": True, "me/open": False}
    assert torch.equal(logits(load_model("me/small")), logits(load_model(tmp_path / "out")))
    assert TOKEN not in "".join(capsys.readouterr())


def test_a_refused_push_keeps_the_folder(tiny, tmp_path, hub, monkeypatch, capsys):
    assert quantize(tiny, "hqq:4", tmp_path / "out", "--push-to-hub", "me/small") == 2
    assert "Set HF_TOKEN" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    monkeypatch.setenv("HF_TOKEN", TOKEN + "x")
    assert quantize(tiny, "hqq:4", tmp_path / "out", "--push-to-hub", "me/small") == 2
    error = capsys.readouterr().err
    assert "HTTP 401" in error
    assert TOKEN not in error
    assert (tmp_path / "out/config.json").exists()


def test_a_failure_leaves_nothing_and_overwrites_nothing(tiny, tmp_path, capsys):
    assert quantize(tiny, "hqq:5", tmp_path / "out") == 2
    assert quantize(tiny, "hqq:4", tmp_path / "out", "--engine-option", "group_size=24") == 2
    assert not any(tmp_path.iterdir())
    assert quantize(tiny, "hqq:4", tiny) == 2
    assert "exists already" in capsys.readouterr().err
