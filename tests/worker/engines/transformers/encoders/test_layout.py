import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.worker.engines.transformers.encoders.loading import load, vectors
from tokenspool_shared.errors import StartError
from tokenspool_worker.checkpoints.encoders import encoder_kind
from tokenspool_worker.checkpoints.sources import Source

TEXTS = ["a", "Some Words", "far more letters than this small model has any room for"]
SIZES = {"vocab_size": 57, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
SIZES |= {"intermediate_size": 32, "max_position_embeddings": 32}


def save(tiny_bert, folder, *modules, **options):
    SentenceTransformer(modules=[Transformer(str(tiny_bert)), *modules], device="cpu", **options).save(
        str(folder), create_model_card=False
    )
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_matches_peer(folder):
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(vectors(load(folder).engine, TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize("mode", [*Pooling.POOLING_MODES, ("mean", "cls")])
def test_every_pooling_matches(tiny_bert, tmp_path, mode):
    assert_matches_peer(save(tiny_bert, tmp_path, Pooling(16, mode)))


def test_older_files_match(tiny_bert, tmp_path):
    save(tiny_bert, tmp_path, Pooling(16))
    flags = ["lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens", "max_tokens", "cls_token"]
    pooling = {"word_embedding_dimension": 16} | {f"pooling_mode_{flag}": True for flag in flags}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 12, "do_lower_case": true}')
    assert_matches_peer(tmp_path)


def test_dense_layers_normalising_and_a_default_prompt_match(tiny_bert, tmp_path):
    layers = Dense(16, 8, use_residual=True), Dense(8, 8, bias=False, activation_function=None, use_residual=True)
    options = {"prompts": {"query": "ask "}, "default_prompt_name": "query", "truncate_dim": 6}
    assert_matches_peer(save(tiny_bert, tmp_path, Pooling(16), *layers, Normalize(), **options))


def test_a_bare_encoder_is_pooled_by_its_mean(tiny_bert):
    assert_matches_peer(tiny_bert)
    embedder = load(tiny_bert).engine
    [vector] = vectors(embedder, ["a"])
    assert embedder.shorten(vector.tobytes(), 4) == vector[:4].tobytes()


@pytest.mark.parametrize(("architecture", "mode"), [("qwen3", "lasttoken"), ("roberta", "cls"), ("t5", "mean")])
def test_other_architectures_match(tiny_bert, tmp_path, architecture, mode):
    config = AutoConfig.for_model(architecture, **SIZES, num_key_value_heads=2)
    AutoModel.from_config(config).save_pretrained(tmp_path / "bare")
    names = ["input_ids", "attention_mask"]
    AutoTokenizer.from_pretrained(tiny_bert, model_max_length=31, model_input_names=names).save_pretrained(
        tmp_path / "bare"
    )
    assert_matches_peer(save(tmp_path / "bare", tmp_path / "saved", Pooling(16, mode)))


def classifier(tiny_bert, folder, labels):
    shutil.copytree(tiny_bert, folder)
    config = AutoConfig.from_pretrained(tiny_bert, num_labels=labels, initializer_range=0.5)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    return folder


def test_a_cross_encoder_saved_with_modules_matches(tiny_bert, tmp_path):
    peer = CrossEncoder(
        str(classifier(tiny_bert, tmp_path / "bare", 1)), device="cpu", activation_fn=torch.nn.Sigmoid()
    )
    peer.save(str(tmp_path / "saved"), create_model_card=False)
    reranker = load(tmp_path / "saved").engine
    expected = peer.predict([("query", text) for text in TEXTS])
    np.testing.assert_allclose(reranker.score(reranker.encode("query", TEXTS)), expected, atol=1e-5)


def test_a_classifier_is_no_reranker(tiny_bert, tmp_path):
    with pytest.raises(StartError, match="classifier with 3 labels"):
        load(classifier(tiny_bert, tmp_path / "three", 3))


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pools by median"),
        ("2_Dense/config.json", {"activation_function": "own.Swish"}, "activation own.Swish"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "to token_embeddings"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("sentence_bert_config.json", {"query_length": 8}, "sets query_length"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_before_the_weights(tiny_bert, tmp_path, file, changes, message):
    edit(save(tiny_bert, tmp_path, Pooling(16), Dense(16, 8)) / file, **changes)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(StartError, match=message):
        load(tmp_path)


def test_an_unknown_module_is_refused(tiny_bert, tmp_path):
    listing = save(tiny_bert, tmp_path, Pooling(16), Normalize()) / "modules.json"
    listing.write_text(listing.read_text().replace('.Normalize"', '.LSTM"'))
    with pytest.raises(StartError, match="has the module LSTM"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"context": 33}, "more than the 32 positions"),
        ({"draft_model": "org/m"}, "draft_model applies to models that generate"),
        ({"engine_option": "page_size=16"}, "page_size applies to models that generate"),
        ({"engine_option": "pooling=cls"}, "no option 'pooling'"),
    ],
)
def test_settings_that_cannot_apply_are_refused(tiny_bert, settings, message):
    with pytest.raises(StartError, match=message):
        load(tiny_bert, **settings)


def test_a_model_without_its_tokenizer_is_refused(tiny_bert, tmp_path):
    shutil.copytree(tiny_bert, tmp_path / "m", ignore=shutil.ignore_patterns("tokenizer*", "vocab*"))
    with pytest.raises(StartError, match="no tokenizer files"):
        load(tmp_path / "m")


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, None),
        ({"architectures": ["GPT2LMHeadModel"]}, None),
        ({"architectures": ["ChatGLMModel"], "auto_map": {"AutoModelForCausalLM": "own.Model"}}, None),
        ({}, None),
        ({"architectures": ["BertForMaskedLM"]}, "embed"),
        ({"architectures": ["XLMRobertaForSequenceClassification"]}, "rerank"),
    ],
)
def test_the_kind_follows_the_architecture(tmp_path, config, kind):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert encoder_kind(Source("m", tmp_path, None, "")) == kind
