import json
import unicodedata
from pathlib import Path

import pytest

from tokenspool.batches.items import guess_format, read_items
from tokenspool.batches.run import pack
from tokenspool.terminal.client_flags import RequestShape
from tokenspool.terminal.files import read_text
from tokenspool_shared.errors import StartError

TABLE = 'id,review\n1,"Très bon, café"\n2,"Said ""no""\ntwice"\n'
PROMPTS = ["Sum up: Très bon, café", 'Sum up: Said "no"\ntwice']
BATCH_LINE = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Très"}}


def items(content, name="in.csv", prompt="Sum up: {review}", encoding=None, kind="completion", system=None):
    path = Path(name)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    text = read_text(path, encoding)
    return read_items(text, guess_format(path, text, prompt), prompt, RequestShape(kind, system, {}))


def prompts(*args, **kwargs):
    return [item.body and item.body["prompt"] for item in items(*args, **kwargs)]


def lines(*values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "doubled cr": lambda text: text.replace("\n", "\r\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "excel": lambda text: text.encode("cp1252"),
    "no last newline": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: f"\n \n{text}\n  \n".encode(),
    "code fence": lambda text: f"```\n{text}```\n".encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_every_format_reads_alike_however_it_was_saved(save):
    assert prompts(save(TABLE)) == PROMPTS
    assert prompts(save(lines({"review": "Très bon, café"}, {"review": 'Said "no"\ntwice'})), "in.jsonl") == PROMPTS
    assert prompts(save(lines(BATCH_LINE)), "in.jsonl", None) == ["Très"]
    assert prompts(save("Très bon, café\nFine\n"), "in.txt", None) == ["Très bon, café", "Fine"]


@pytest.mark.parametrize(
    "table",
    [
        TABLE.replace("id,", "id;").replace('1,"Très bon, café"', "1;Très bon, café").replace("2,", "2;"),
        TABLE.replace("id,", "id\t").replace("1,", "1\t").replace("2,", "2\t"),
        TABLE.replace("id,", "id|").replace("1,", "1|").replace("2,", "2|"),
        TABLE.replace("id,", "id, ").replace("1,", "1, ").replace("2,", "2, "),
        TABLE.replace("id,review", "id , REVIEW\u00a0"),
        TABLE.replace("review\n", "review,\n") + ",,\n,,\n",
        TABLE.replace("\n2,", "\n,\n\nid,review\n2,"),
        "Customer reviews\n\n" + TABLE,
        "Review\n" + TABLE,
        "Review,\n" + TABLE,
        "Exported,today\nBy,me\n" + TABLE,
        "sep=,\n" + TABLE,
        unicodedata.normalize("NFD", TABLE),
    ],
)
def test_a_table_as_people_lay_it_out_reads_like_the_clean_one(table):
    assert prompts(table) == PROMPTS
    assert [item.columns["id"] for item in items(table)] == ["1", "2"]


def test_a_single_column_keeps_its_commas_and_a_tsv_its_quotes():
    assert prompts("review\nGood, cheap\nBad; slow, loud\n", prompt="{review}") == ["Good, cheap", "Bad; slow, loud"]
    assert prompts('id\treview\n1\t"Great" value\n2\t"5 inch\n', "in.tsv", "{review}") == ['"Great" value', '"5 inch']


def test_a_long_cell_is_read_whole():
    assert prompts("id,review\n1," + "x" * 300_000, prompt="{review}") == ["x" * 300_000]


def test_a_row_with_nothing_to_ask_is_kept_and_not_sent():
    read = items("id,review\n1,Fine\n2,\nTotal\n")
    assert [item.body for item in read] == [{"prompt": "Sum up: Fine"}, None, None]
    assert pack(read)[0].source_lines == [2]


def test_unnamed_and_repeated_columns_lose_nothing():
    [item] = items(",note,review,note\n0,a,Fine,b\n")
    assert item.columns == {"column_1": "0", "note": "a", "review": "Fine", "note_2": "b"}


def test_a_template_takes_any_column_name_and_leaves_json_and_cells_alone():
    template = '{First Name}/{a.b[0]}: {{x}} as {"k": {"j": 1}} or {}'
    assert prompts("first_name,a.b[0]\n{a.b[0]},\\1\n", prompt=template) == [
        '{a.b[0]}/\\1: {x} as {"k": {"j": 1}} or {}'
    ]


def test_a_text_file_is_lines_unless_it_is_json_or_the_prompt_names_columns():
    assert prompts("a,b\n{c}\n", "in.txt", "Say {line}") == ["Say a,b", "Say {c}"]
    assert prompts("a\u2028b\n", "in.txt", None) == ["a\u2028b"]
    assert prompts(lines({"prompt": "a"}), "in.txt", None) == ["a"]
    assert prompts(TABLE, "in.txt") == PROMPTS


def test_json_may_be_an_array_or_strings():
    assert prompts(json.dumps([{"Prompt": "a"}, "b"], indent=2), "in.json", None) == ["a", "b"]


def test_a_json_line_may_bring_messages_and_parameters_but_a_column_is_never_one():
    record = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0.5, "id": 7}
    [own] = items(lines(record), "in.jsonl", None, kind="chat", system="Be brief.")
    system = {"role": "system", "content": "Be brief."}
    assert own.body == {"messages": [system, *record["messages"]], "temperature": 0.5}
    assert items(lines(record), "in.jsonl", "{id}")[0].body == {"prompt": "7"}


def test_batch_lines_are_split_by_route_and_by_count():
    routes = ["/v1/completions", "/v1/embeddings", "/v1/completions", "/v1/completions"]
    read = items(lines(*(BATCH_LINE | {"custom_id": f"c{i}", "url": url} for i, url in enumerate(routes))), "f", None)
    assert [part.source_lines for part in pack(read, max_lines=2)] == [[1, 3], [2], [4]]


def test_another_code_page_is_never_read_without_a_note_and_can_be_named(capsys):
    for text, encoding in [("Очень хорошо", "cp1251"), ("Był świetny", "cp1250"), ("とても良い", "shift_jis")]:
        content = f"review\n{text}\n".encode(encoding)
        items(content)
        assert "give --encoding" in capsys.readouterr().err
        assert prompts(content, prompt="{review}", encoding=encoding) == [text]
        assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "content", "prompt", "message"),
    [
        ("in.csv", "", "{review}", "no rows"),
        ("in.csv", "id,review\n", "{review}", "no prompts"),
        ("in.csv", "id,review\n1,\n", "{review}", "'review' is empty in every row"),
        ("in.csv", TABLE, "{reviw}", "no column 'reviw'. The header on line 1 has 'id', 'review'"),
        ("in.csv", TABLE, None, "no column 'prompt'.*--prompt"),
        ("in.csv", TABLE, "Sum up", "uses no column"),
        ("in.csv", "Review,review\na,b\n", "{review}", "'review' twice"),
        ("in.csv", TABLE + "3,Good, cheap\n", "{review}", "Line 5 has 3 cells, and the header on line 1 has 2"),
        ("in.csv", "id,review\n1,Good, cheap\n2,Bad, dear\n", "{review}", "Line 2 has 3 cells"),
        ("in.csv", TABLE + '3,"Open\n4,Fine\n', "{review}", "line 5 has a quote mark that is not closed"),
        ("in.csv", b"PK\x03\x04...", "{review}", "workbook"),
        ("in.jsonl", '{"prompt": "a"}\n\n{"prompt": b}\n', None, "Line 3 is not valid JSON.*column 12"),
        ("in.jsonl", '{"prompt": "a"}\n7\n', None, "Line 2 must be a JSON object"),
        ("in.jsonl", '{"a":' * 100_000, None, "Line 1 is nested too deeply"),
        ("in.jsonl", lines({"text": "a"}), None, "Line 1 has no 'prompt'.*'text'"),
        ("in.jsonl", lines({"review": "a"}, {"id": 2}), "{review}", "Line 2 has no 'review'"),
        ("in.jsonl", lines(BATCH_LINE, BATCH_LINE), None, "Line 2 repeats the custom_id 'a' of line 1"),
        ("in.jsonl", lines(BATCH_LINE, {"custom_id": "b"}), None, "Line 2 needs a 'body'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_rightly_gets_a_message_with_the_cause(name, content, prompt, message):
    with pytest.raises(StartError, match=message):
        items(content, name, prompt)
