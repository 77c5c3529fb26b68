import base64
import json

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from tests.worker.engines.conformance.tiny_model import CHAT_TEMPLATE, tiny_tokenizer
from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.checkpoints.sources import Source
from tokenspool_worker.engines.registry import load_model
from tokenspool_worker.text.hub_tokenizer import load_tokenizer

SPECIAL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
TEMPLATE = "{{ bos_token }}[INST]{{ messages[0].content }}[/INST]"
HI = [{"role": "user", "content": "hi"}]


def load(folder):
    return load_tokenizer(Source("model", folder, None, ""), ModelSettings())


def write_json(path, **content):
    path.write_text(json.dumps(content))


@pytest.fixture
def tekken(tmp_path):
    """A folder whose only tokenizer file is Mistral's. Its ids are the special tokens, the bytes, `hi` and `12`."""
    pieces = [*(bytes([byte]) for byte in range(256)), b"hi", b"12"]
    write_json(
        tmp_path / "tekken.json",
        config={"pattern": r" ?\p{L}+|\p{N}|.", "default_vocab_size": 263, "default_num_special_tokens": 5},
        vocab=[{"rank": rank, "token_bytes": base64.b64encode(each).decode()} for rank, each in enumerate(pieces)],
        special_tokens=[{"rank": rank, "token_str": each, "is_control": True} for rank, each in enumerate(SPECIAL)],
    )
    write_json(tmp_path / "config.json", model_type="mistral", transformers_version="4.50.0")
    return tmp_path


def test_chat_template_json_serves_where_the_tokenizer_has_no_template(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    write_json(tmp_path / "chat_template.json", chat_template=TEMPLATE)
    own = load(tmp_path)
    assert own.chat_template == CHAT_TEMPLATE
    (tmp_path / "chat_template.jinja").unlink()
    assert (load(tmp_path).chat_template, load(tmp_path).fingerprint) == (TEMPLATE, own.fingerprint)
    write_json(tmp_path / "chat_template.json", chat_template=7)
    with pytest.raises(StartError, match=r"chat_template\.json is not text"):
        load(tmp_path)


def test_tekken_alone_gives_a_whole_tokenizer(tekken):
    write_json(tekken / "chat_template.json", chat_template=TEMPLATE)
    tokenizer = load(tekken)
    assert tokenizer.encode("hi", add_special_tokens=True) == [1, 261]
    assert tokenizer.encode(tokenizer.render_chat(HI, {}), add_special_tokens=False) == [1, 3, 261, 4]
    assert tokenizer.end_ids == {2}
    text = "é 漢字"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text, add_special_tokens=False))) == text.encode()


def test_tekken_with_no_template_names_the_extra_that_has_one(tekken, caplog):
    assert load(tekken).chat_template is None
    assert "[mistral]" in caplog.text


def test_beside_tekken_a_tokenizer_json_splits_text_by_mistrals_pattern(tekken):
    alone = load(tekken)
    alone.backend.save_pretrained(tekken)
    write_json(tekken / "tokenizer_config.json", bos_token="<s>", eos_token="</s>")
    core = Tokenizer.from_file(str(tekken / "tokenizer.json"))
    core.pre_tokenizer[0] = pre_tokenizers.Split(Regex(r"\p{N}{1,3}|\p{L}+|."), "isolated")
    # transformers corrects only a vocabulary of about Mistral's size.
    vocabulary = core.get_vocab() | {f"unused{index}": index for index in range(263, 2**17)}
    core.model = models.BPE(vocabulary, [("1", "2")])
    core.save(str(tekken / "tokenizer.json"))
    assert core.encode("12", add_special_tokens=False).ids == [262]

    both = load(tekken)
    assert both.encode("12", add_special_tokens=False) == alone.encode("12", add_special_tokens=False) == [54, 55]


def test_the_transformers_engine_sends_mistrals_own_format_to_vllm(tekken):
    (tekken / "config.json").rename(tekken / "params.json")
    with pytest.raises(StartError, match=r"Mistral's own format.*--engine vllm"):
        load_model(ModelSettings(model=str(tekken), engine="transformers"))
