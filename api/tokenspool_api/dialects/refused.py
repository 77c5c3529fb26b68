"""Parameters that other servers know and Tokenspool cannot honour, each with the values that ask for nothing."""

from tokenspool_api.dialects.body import Unsupported

_SAMPLING: Unsupported = {
    # OpenAI
    "moderation": (),
    "prompt_cache_retention": ("in_memory", "in-memory"),
    # vLLM
    "allowed_token_ids": (),
    "bad_words": ([],),
    "cache_salt": (),
    "guided_grammar": (),
    "guided_whitespace_pattern": (),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "min_tokens": (0,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "stop_token_ids": ([],),
    "structural_tag": (),
    "use_beam_search": (False,),
    # llama.cpp
    "grammar": ("",),
    "lora": ([],),
    "samplers": (),
}

_CONVERSATION: Unsupported = {
    **_SAMPLING,
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "echo": (False,),
    "include_reasoning": (True,),
    "mm_processor_kwargs": ({},),
    "suffix": ("",),
    "thinking_token_budget": (),
    "tool_prompt": (),
}

REFUSED_IN_CHAT: Unsupported = {
    **_CONVERSATION,
    "audio": (),
    "modalities": (["text"],),
    "prediction": (),
    "verbosity": ("medium",),
    "web_search_options": (),
}

REFUSED_IN_COMPLETION: Unsupported = {
    **_SAMPLING,
    "add_special_tokens": (True,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
}

REFUSED_IN_RESPONSE: Unsupported = {
    **_CONVERSATION,
    "access_programs": ({},),
    "background_options": ({},),
    "best_of": (1,),
    "context_management": ([],),
    "conversation": (),
    "image": ({}, {"context_compression": "auto"}, {"context_compression": "disabled"}),
    "n": (1,),
    "prompt": (),
    "storage_routing": ({},),
}
