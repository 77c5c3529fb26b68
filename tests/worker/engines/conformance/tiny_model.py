"""A small random Llama with its own tokenizer, which every engine can load, and the stock model's view of it."""

import itertools
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_ID = 2
VOCAB_SIZE = 512
# One token, so that a bias can make the model choose to call a tool.
CALL_START, CALL_START_ID = '<tool_call>{"', VOCAB_SIZE - 1
CONTEXT = 1024
ROPE_BASE = 500.0
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
# Logits this close count as a tie: engines round differently, and llama.cpp keeps 16-bit weights and cache.
TIE = 0.1


def write_tiny_model(folder: Path, *, context: int = CONTEXT) -> Path:
    """Left alone it writes ASCII without end; only a bias or a grammar draws other tokens from it."""
    tokenizer = tiny_tokenizer()
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=context,
        rope_parameters={"rope_type": "default", "rope_theta": ROPE_BASE},
        initializer_range=0.1,
        tie_word_embeddings=False,
        bos_token_id=1,
        eos_token_id=END_ID,
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = LlamaForCausalLM(config)
        model.lm_head.weight *= 5
        for token_id in range(VOCAB_SIZE):
            text = tokenizer.decode([token_id])
            if token_id < len(SPECIAL) or not (text.isascii() and text.isprintable()):
                model.lm_head.weight[token_id] = 0
    # It keeps every token, so it changes no text.
    model.generation_config.update(do_sample=True, top_k=VOCAB_SIZE)
    # Rounded once here, the weights are the same for the engines that keep 16 bits.
    model.half().float().save_pretrained(folder)
    return folder


def tiny_tokenizer() -> PreTrainedTokenizerFast:
    singles = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = list(itertools.product("Ġetaoinshrdlucmw", repeat=2))[: CALL_START_ID - len(singles)]
    vocabulary = {token: index for index, token in enumerate([*singles, *map("".join, merges), CALL_START])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=SPECIAL[1], eos_token=SPECIAL[END_ID], chat_template=CHAT_TEMPLATE
    )


class StockModel:
    """transformers' own forward pass, which every engine is judged by."""

    def __init__(self, folder: Path):
        self._model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)

    @torch.no_grad()
    def logprobs(self, prompt_ids, output_ids):
        """[output, vocabulary]: the distribution from which each output token was drawn."""
        logits = self._model(torch.tensor([[*prompt_ids, *output_ids]])).logits[0]
        return logits[len(prompt_ids) - 1 : -1].log_softmax(-1)

    def assert_greedy(self, prompt_ids, output_ids, logit_bias=None):
        assert output_ids
        rows = self.logprobs(prompt_ids, output_ids)
        for token, bias in (logit_bias or {}).items():
            rows[:, token] += bias
        shortfall = rows.max(-1).values - rows[range(len(output_ids)), list(output_ids)]
        assert shortfall.max() < TIE, f"token {shortfall.argmax()} is {shortfall.max():.2f} below the likeliest"
