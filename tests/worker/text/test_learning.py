"""Every chat template in `trl`: its own turn, replayed as the model's output, reads back as what was put in."""

import json
import logging
import re
from pathlib import Path

import pytest

from tests.worker.text.scripts import PieceTokenizer, assert_stream_is_choice, make_job, settled
from tests.worker.text.templates import ALL, FAMILIES, TOOLS, calls_of, job_for, own_turn, tokenizer_for

PROPERTIES = {
    "code": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "nested": {"type": "object"},
    "number_text": {"type": "string"},
    "ratio": {"type": "number"},
    "text": {"type": "string"},
}
AWKWARD = {
    "code": "007",
    "count": -3,
    "flag": False,
    "items": [1, ["a", "b c"], [], {"k": [True, None]}],
    "maybe": "Nonesuch",
    "nested": {"inner": {"deep": 'x "y"'}},
    "number_text": "12",
    "ratio": 2.5,
    "text": '  She said "it\'s <b>, (5)",\n\n\tC:\\new {x} é日😀\n',
}
NOTE = {"name": "note", "description": "Takes a note.", "parameters": {"type": "object", "properties": PROPERTIES}}
CALLS = [("note", AWKWARD), ("time", {}), ("weather", {"city": "Oslo"})]
THOUGHT, ANSWER = 'I weigh "it".\n\nAnd {decide}.', "It is <b>sunny</b>.\n\n- [x] {really}"
OPTIONS = {"tools": [NOTE, *TOOLS], "template_kwargs": {"enable_thinking": True}}
DOCS = (Path(__file__).parents[3] / "docs/models.md").read_text(encoding="utf-8")
TURNS = [
    {"content": ANSWER},
    {"content": ANSWER, "thought": THOUGHT},
    {"calls": CALLS[:1]},
    {"calls": CALLS},
    {"calls": CALLS[2:], "thought": THOUGHT},
    {"calls": CALLS[2:], "content": "Let me see."},
]


def shown(turn, text):
    """What of a turn its template has written: the thought, the answer and the calls."""
    thought, content = turn.get("thought"), turn.get("content", "")
    calls = [call for call in turn.get("calls", ()) if call[0] in text]
    if "<|channel|>analysis<|message|>Let me see." in text:
        # gpt-oss files the text beside a call as a thought.
        thought, content = content, ""
    return thought if thought and thought in text else None, content if content in text else "", calls


def read(choice):
    return choice.reasoning, choice.text, calls_of(choice)


@pytest.mark.parametrize("name", ALL)
def test_each_turn_that_a_template_can_show_reads_back(name):
    texts = {}
    for special in (True, False)[: 1 + (name in FAMILIES)]:
        job = job_for(name, special, **OPTIONS)
        for place, turn in enumerate(TURNS):
            text = texts[place] = texts[place] if place in texts else own_turn(name, job, **turn)
            if text is None:
                assert "calls" in turn
                continue
            # SentencePiece's decoder takes off the space that some templates put before an answer.
            text = text.removeprefix(" ") if "to=" not in text else text
            log, choice = job.run(job.tokenizer.encode(text))
            assert read(choice) == shown(turn, text), text
            assert (choice.finish_reason == "tool_calls") == bool(choice.tool_calls)
            assert_stream_is_choice(log, choice)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_split_of_a_turn_reads_alike_and_survives_a_failover_anywhere(name):
    job = job_for(name, special=False, **OPTIONS)
    for turn in ({"calls": CALLS[:2], "thought": THOUGHT}, {"calls": CALLS[:1], "thought": THOUGHT}):
        if text := own_turn(name, job, **turn):
            break
    data, expected = text.encode(), shown(turn, text)
    assert expected[2]
    for place in range(len(data)):
        assert read(job.run(job.tokenizer.ids(*filter(None, (data[:place], data[place:]))))[1]) == expected
    assert read(settled(job, job.tokenizer.ids(*re.findall(b"(?s).{1,5}", data)))) == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_a_string_argument_streams_as_it_is_written(name):
    job = job_for(name, **OPTIONS)
    text = own_turn(name, job, calls=[("note", {"text": "word " * 20})])
    log, _ = job.run(job.tokenizer.encode(text))
    deltas = [delta for entry in log for delta in entry.event.tool_calls or ()]
    assert (deltas[0].function.name, len(deltas) >= 100) == ("note", True)


@pytest.mark.parametrize("name", FAMILIES)
def test_no_limit_on_tokens_lets_markup_into_the_answer(name):
    text = own_turn(name, job_for(name, **OPTIONS), thought="Hm", calls=CALLS[2:])
    token_ids = tokenizer_for(name).encode(text)
    job = job_for(name, **OPTIONS)
    for limit in range(1, len(token_ids)):
        prompts = [job.plan.prompts[0].model_copy(update={"max_tokens": limit})]
        job.plan = job.plan.model_copy(update={"prompts": prompts})
        written = job.run(token_ids)[1].text.strip()
        # Until it has a tool's name, Llama's call may be an answer in JSON. A lone "<" may be text.
        assert not written or (name in ("llama3_1", "inkling") and "<" not in written) or written == "<", limit


def test_the_docs_name_each_template_that_takes_tools_and_shows_no_calls():
    def lists_only(name):
        prompt = tokenizer_for(name).render_chat([{"role": "user", "content": "Hi"}], {"tools": [{"function": NOTE}]})
        return "Takes a note." in prompt and not tokenizer_for(name).chat.example

    exceptions = [name for name in ALL if "training" not in name and lists_only(name)]
    assert exceptions
    assert [name for name in exceptions if f"`{name}`" not in DOCS] == []


HARMONY = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ('<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}<|call|>', ""),
        ('<|channel|>analysis to=functions.weather<|message|>{"city":"Oslo"}<|call|>', ""),
        (
            "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant<|channel|>commentary to=weather"
            '<|message|>{"city":"Oslo"}<|call|>',
            "On it.",
        ),
    ],
)
def test_gpt_oss_may_name_the_tool_anywhere_in_a_header(text, content):
    job = job_for("gptoss")
    assert read(settled(job, job.tokenizer.encode(HARMONY + text))) == ("Hm", content, CALLS[2:])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gemma4", "<|channel>thought\nHm<channel|>Yes<turn|>"),
        ("gemma4_v6", "<|channel>thought\nHm<channel|>Yes<turn|>"),
        ("deepseek_r1_distill", "Hm\n</think>\n\nYes"),
        ("olmo3_think", "Hm</think>Yes"),
        ("phi4_mini_reasoning", "<think>Hm</think>Yes"),
    ],
)
def test_a_thought_is_read_where_the_template_would_not_show_it(name, text):
    job = job_for(name, tools=[])
    assert read(settled(job, job.tokenizer.encode(text))) == ("Hm", "Yes", [])


def test_a_format_with_call_ids_is_learned():
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
        "{{ '[/INST]' if m.role == 'user' else eos_token }}{% endfor %}"
    )
    job = make_job(PieceTokenizer(["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"], template), tools=TOOLS)
    text = '[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}'
    assert read(settled(job, job.tokenizer.encode(text))) == (None, "", CALLS[2:])


def test_a_format_that_does_not_read_back_gives_way_to_the_described_one_and_the_log_says_so(caplog):
    lossy = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}{% for c in m.tool_calls or [] %}"
        "<run {{ c.function.name }}{% for k, v in c.function.arguments.items() %} {{ k }} {{ v }}{% endfor %}>"
        "{% endfor %}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )
    with caplog.at_level(logging.INFO):
        job = make_job(PieceTokenizer(template=lossy), tools=TOOLS)
        assert PieceTokenizer(template=tokenizer_for("glm5").chat_template).chat.example
    described, learned = caplog.messages
    assert "described in the prompt" in described
    assert "<think>…</think>" in learned
    assert "<tool_call>tool_name<arg_key>parameter</arg_key>" in learned
    assert "You have these tools" in job.prompt
    call = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
    assert calls_of(settled(job, f"<tool_call>{call}</tool_call>".encode())) == CALLS[2:]
