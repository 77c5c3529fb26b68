import pytest

from tests.worker.text.scripts import HELLO, INFO, Model, PieceTokenizer, refusal_of, settled
from tests.worker.text.templates import ALL, FAMILIES, calls_of, job_for, own_turn, tokenizer_for
from tokenspool_worker.text.plan import can_resume

THINKING = ["qwen3", "qwen3_5_think", "gemma4_v5", "glm4moe", "gptoss"]


def prefilled(name, content="", reasoning=None, **fields):
    last = {"role": "assistant", "content": content, "reasoning": reasoning}
    return job_for(name, **{"tools": [], "messages": [*HELLO, last], "continue_final_message": True} | fields)


def answer_to(job, text):
    choice = settled(job, job.tokenizer.encode(text))
    return choice.reasoning, choice.text


@pytest.mark.parametrize("name", ALL)
def test_the_answer_continues_the_last_message_on_every_template(name):
    job = prefilled(name, '{"name": ')
    assert job.prompt.endswith('{"name": ')
    assert job.prompt.count("Hello") == 1
    assert answer_to(job, ' "Ada"}') == (None, ' "Ada"}')


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("qwen2_5", "<|im_start|>assistant\nIt is"),
        ("qwen3", "<|im_start|>assistant\n<think>\n\n</think>\n\nIt is"),
        ("qwen3_5_think", "<|im_start|>assistant\n<think>\n\n</think>\n\nIt is"),
        ("gptoss", "<|start|>assistant<|channel|>final<|message|>It is"),
    ],
)
def test_a_prefill_stands_where_the_template_puts_an_answer(name, ending):
    assert prefilled(name, "It is").prompt.endswith(ending)


@pytest.mark.parametrize("name", THINKING)
def test_a_thought_is_continued_and_then_answered(name):
    whole = job_for(name, tools=[], template_kwargs={"enable_thinking": True})
    turn = own_turn(name, whole, "Yes.", "Let me see.").lstrip()
    job = prefilled(name, reasoning="Let me")
    assert job.prompt == whole.prompt + turn.partition(" see.")[0]
    assert answer_to(job, turn.partition("Let me")[2].partition("Yes.")[0] + "Yes.") == (" see.", "Yes.")
    assert prefilled(name, "Ye", "Let me see.").prompt == whole.prompt + turn.partition("s.")[0]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
@pytest.mark.parametrize(
    ("prefill", "rest", "expected"),
    [
        ("<think>\n", "Hm.\n</think>\n\nYes.", ("Hm.", "Yes.")),
        ("<think>\nLet me", " see.\n</think>\n\nYes.", (" see.", "Yes.")),
        ("<think>\nHm.\n</think>\n\n", "Yes.", (None, "Yes.")),
        ("<think>\nHm.\n</think>\n\nIt", " is.", (None, " is.")),
    ],
)
def test_a_prefill_may_write_the_thoughts_tags(name, prefill, rest, expected):
    job = prefilled(name, prefill)
    assert job.prompt.endswith("<|im_start|>assistant\n" + prefill)
    assert answer_to(job, rest) == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_an_empty_prefill_is_an_ordinary_turn(name):
    assert prefilled(name).plan.prompts == job_for(name, tools=[]).plan.prompts


def test_a_call_may_follow_the_continued_text():
    job = prefilled("qwen2_5", "Let me", tools=[{"name": "time"}])
    call = '\n<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
    choice = settled(job, job.tokenizer.encode(" look." + call))
    assert (choice.text, calls_of(choice)) == (" look.", [("time", {})])


def test_a_grammar_binds_the_answer_after_a_continued_thought():
    job = prefilled("qwen3", "<think>\nLet me", grammar={"choice": ["yes"]})
    choice = Model(job, " see.\n</think>\n\nWell", " see.\n</think>\n\nyes").settled()
    assert (choice.reasoning, choice.text) == (" see.", "yes")


@pytest.mark.parametrize(
    ("last", "fields", "cause"),
    [
        ({}, {"grammar": {"json_schema": {}}}, "Structured output"),
        ({}, {"tools": [{"name": "time"}], "tool_choice": "required"}, "required tool call"),
        ({"role": "user"}, {}, "'user'"),
        ({"tool_calls": [{"id": "1", "name": "time", "arguments": "{}"}]}, {}, "tool calls"),
    ],
)
def test_what_cannot_be_continued_is_refused(last, fields, cause):
    messages = [*HELLO, {"role": "assistant", "content": "{"} | last]
    problem = refusal_of(tokenizer_for("qwen3"), messages=messages, continue_final_message=True, **fields)
    assert problem.param == "continue_final_message"
    assert cause in problem.message


def test_a_template_that_hides_the_last_message_is_named_as_the_cause():
    tokenizer = PieceTokenizer(template="{{ messages[0].content }}")
    messages = [*HELLO, {"role": "assistant", "content": "{"}]
    assert "chat template" in refusal_of(tokenizer, messages=messages, continue_final_message=True).message


def test_only_a_worker_that_knows_prefills_continues_one():
    plan = prefilled("qwen2_5", "It").plan
    assert plan.fingerprint != INFO.fingerprint
    assert can_resume(plan, INFO.model_copy(update={"context": 20_000}))
