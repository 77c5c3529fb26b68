import pytest

from tokenspool_shared.errors import Refusal, StartError
from tokenspool_worker.text.prompt.templates import TEMPLATE_NAMES, ChatTemplate, named_template

TURNS = [("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "{{ 7 * 7 }}")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
OPENCHAT = (
    "S<|end_of_turn|>GPT4 Correct User: U<|end_of_turn|>GPT4 Correct Assistant: A<|end_of_turn|>"
    "GPT4 Correct User: V<|end_of_turn|>GPT4 Correct Assistant:"
)
RENDERED = {
    "alpaca": "S\n\n### Instruction:\nU\n\n### Response:\nA$\n\n### Instruction:\nV\n\n### Response:\n",
    "chatml": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
    "<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n",
    "command-r": "<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>S<|END_OF_TURN_TOKEN|><|START_OF_TURN_TOKEN|><|USER_TOKEN|>U"
    "<|END_OF_TURN_TOKEN|><|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>A<|END_OF_TURN_TOKEN|><|START_OF_TURN_TOKEN|>"
    "<|USER_TOKEN|>V<|END_OF_TURN_TOKEN|><|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>",
    "mistral": "[INST] S\n\nU [/INST] A$[INST] V [/INST]",
    "openchat": OPENCHAT,
    "phind": "### System Prompt\nS\n\n### User Message\nU\n\n### Assistant\nA\n\n"
    "### User Message\nV\n\n### Assistant\n",
    "starling": OPENCHAT,
    "tess": "SYSTEM: S\nUSER: U\nASSISTANT: A\nUSER: V\nASSISTANT:",
    "vicuna": "S USER: U ASSISTANT: A$USER: V ASSISTANT:",
    "zephyr": "<|system|>\nS$\n<|user|>\nU$\n<|assistant|>\nA$\n<|user|>\nV$\n<|assistant|>\n",
}


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_each_built_in_template_has_its_models_layout_and_keeps_content_as_text(name):
    template, _ = named_template(name)
    assert template.render(MESSAGES, {"eos_token": "$"}).replace("{{ 7 * 7 }}", "V") == RENDERED[name]


def test_a_file_has_the_features_that_hub_templates_use(tmp_path):
    path = tmp_path / "mine.jinja"
    path.write_text(
        "\ufeff{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
        "{{ strftime_now('%%') }}<|im_end|>"
    )
    template, ends = named_template(str(path))
    assert template.render([{"role": "user", "content": "<é>"}], {}) == '{"role": "user", "content": "<é>"}%<|im_end|>'
    assert ends == ("<|im_end|>",)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "chatml"),
        (b"\xff\xfe", "UTF-8"),
        (b"ok\n{% for %}", "Line 2"),
        (b"Hello", "`messages`"),
        (b"{{ messages.__class__.__name__ }}", "unsafe"),
        (b"{{ messages.append(1) }}", "unsafe"),
        (b"{% include 'other.jinja' %}", "fails on"),
    ],
)
def test_a_bad_template_stops_the_start_with_the_cause(tmp_path, content, words):
    path = tmp_path / "mine.jinja"
    if content:
        path.write_bytes(content)
    with pytest.raises(StartError, match="--chat-template") as caught:
        named_template(str(path))
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("source", "words"),
    [("{{ raise_exception('Roles must alternate') }}", "alternate"), ("{{ 1 + 'a' }}", "TypeError")],
)
def test_a_template_that_rejects_a_conversation_refuses_the_job(source, words):
    with pytest.raises(Refusal, match=words):
        ChatTemplate(source).render(MESSAGES, {})
