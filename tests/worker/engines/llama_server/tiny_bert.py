"""A small random BERT, as a transformers model and as a GGUF file that embeds or reranks."""

import string

import gguf
import torch
from transformers import BertConfig, BertForSequenceClassification

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CONTEXT = 64


def token_ids(*texts):
    """Each text is single letters with spaces between."""
    ids = [SPECIAL.index("[CLS]")]
    for text in texts:
        ids += [len(SPECIAL) + string.ascii_lowercase.index(letter) for letter in text.split()] + [
            SPECIAL.index("[SEP]")
        ]
    return ids


def write_tiny_bert(path, *, rerank):
    tokens = SPECIAL + [f"▁{letter}" for letter in string.ascii_lowercase]
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = BertConfig(
        vocab_size=len(tokens), max_position_embeddings=CONTEXT, num_labels=1, initializer_range=0.15, **shape
    )
    torch.manual_seed(0)
    model = BertForSequenceClassification(config).eval()

    writer = gguf.GGUFWriter(path, "bert")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_causal_attention(False)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t in SPECIAL else gguf.TokenType.NORMAL for t in tokens])
    writer.add_token_type_count(2)
    for index, add in enumerate(("pad", "unk", "bos", "sep", "mask")):
        getattr(writer, f"add_{add}_token_id")(index)
    writer.add_eos_token_id(SPECIAL.index("[SEP]"))
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(False)
    if not rerank:
        writer.add_pooling_type(gguf.PoolingType.MEAN)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config.num_hidden_layers)
    head = {"bert.pooler.dense": "cls", "classifier": "cls.output"}
    for name, weight in model.state_dict().items():
        module, _, part = name.rpartition(".")
        if module not in head or rerank:
            writer.add_tensor(
                f"{head.get(module) or names.get_name(module.removeprefix('bert.'))}.{part}", weight.numpy()
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model
