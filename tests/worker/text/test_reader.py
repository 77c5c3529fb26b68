import pytest

from tests.worker.text.scripts import PieceTokenizer, make_job, settled

OPENS_THINKING = "{{ messages[0].content ~ '<think>\\n' }}"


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
