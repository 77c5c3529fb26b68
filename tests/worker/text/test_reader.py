import pytest

from tests.worker.text.scripts import PieceTokenizer, make_job, settled
from tests.worker.text.templates import job_for

OPENS_THINKING = "{{ messages[0].content ~ '<think>\\n' }}"
ANALYSIS, FINAL, NEXT = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|start|>assistant"


@pytest.mark.parametrize(
    ("template", "pieces", "reasoning", "text"),
    [
        (None, ["\n<think>\nOne.\n\nTwo <b>.\n</think>\n\nYes \n"], "One.\n\nTwo <b>.", "Yes \n"),
        (None, ["<think>", "Hm", "</think>", "Yes"], "Hm", "Yes"),
        (None, ["<think>\n\n</think>\n\nYes"], None, "Yes"),
        (None, ["<think>Never done </th"], "Never done </th", ""),
        (None, ["Use <think>a</think> tags"], None, "Use <think>a</think> tags"),
        (None, [" <thin"], None, " <thin"),
        (OPENS_THINKING, ["Hm\n</think>\nYes"], "Hm", "Yes"),
        (OPENS_THINKING, ["<think>Hm</think>Yes"], "Hm", "Yes"),
        (OPENS_THINKING, ["<th"], "<th", ""),
    ],
)
def test_thinking_is_split_from_a_chats_answer(template, pieces, reasoning, text):
    job = make_job(PieceTokenizer(["<think>", "</think>"], template))
    choice = settled(job, job.tokenizer.byte_ids(*pieces))
    assert (choice.reasoning, choice.text) == (reasoning, text)


def test_a_plain_prompt_keeps_its_thinking_in_the_text():
    assert settled(make_job(prompts=["a"]), b"<think>b</think>c").text == "<think>b</think>c"


@pytest.mark.parametrize(
    ("name", "output", "reasoning", "text"),
    [
        ("gptoss", f"{ANALYSIS}A<|end|>{NEXT}{ANALYSIS}B<|end|>{NEXT}{FINAL}Yes", "A\nB", "Yes"),
        ("gptoss", f"{ANALYSIS}A{NEXT}{FINAL}Yes", "A", "Yes"),
        ("gptoss", f"{ANALYSIS}A{FINAL}Yes", "A", "Yes"),
        ("gemma4_v5", "<|channel>thought\nA<channel|><|channel>thought\nB<channel|>Yes", "A\n\nB", "Yes"),
        ("gemma4_v5", "Yes, <|channel>thought\nA<channel|>it is.", "A", "Yes, it is."),
        ("mistral_large_4", "[THINK]A[/THINK]Yes, [THINK]B[/THINK]it is.", "A\nB", "Yes, it is."),
    ],
)
def test_a_later_thought_stays_out_of_the_answer_and_an_answers_header_ends_one(name, output, reasoning, text):
    job = job_for(name, tools=[], template_kwargs={"enable_thinking": True})
    choice = settled(job, job.tokenizer.encode(output))
    assert (choice.reasoning, choice.text) == (reasoning, text)


def test_an_answer_may_spell_the_opening_of_a_thought():
    job = job_for("mistral_large_4", tools=[])
    assert settled(job, b"It writes [THINK] first.").text == "It writes [THINK] first."
