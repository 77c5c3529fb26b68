"""Records how a release reads tool calls, event by event, for `test_plans.py` to go on from.

Run it from that release's checkout, which must come first on the path: `python write_plans.py > plans.json`.
"""

import json
import re

from tests.text.scripts import INFO, PieceTokenizer, make_job
from tests.text.tool_templates import TEMPLATES, TOOLS

from tests.support.byte_tokenizer import END_ID
from tokenspool_worker.engines.interface import Update

SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
ARGUMENTS = '{"city": "Oslo", "days": [10, 2]}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
LLAMA = CALL.replace("arguments", "parameters")
STRICT = {"tools": [TOOLS[0] | {"strict": True}, TOOLS[1]]}
FORGETFUL = {"info": {"capabilities": INFO.capabilities - {"resume_grammar"}}}
# The template, the request, and what the model writes in each sequence.
CASES = [
    ("hermes", {}, [f"<think>Hm </think>\nWait. \n<tool_call>\n{CALL}\n</tool_call>\nOr {CALL}\n"]),
    ("llama3", {}, [f"{LLAMA}; {LLAMA}"]),
    ("mistral", {}, [f"Sure.[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS] [{CALL}]"]),
    ("hermes", {"tool_choice": "required"}, [f"[{CALL}, {CALL}]"]),
    ("hermes", {"grammar": {"json_schema": {"type": "object"}}}, [CALL, CALL]),
    ("hermes", {"grammar": {"json_schema": {"type": "object"}}}, ['{"name": "Bob", "age": 10}']),
    ("hermes", STRICT, ['So <tool_call> {"x', CALL, '</tool_call><tool_call>{"', CALL, "Done"]),
    ("hermes", STRICT | FORGETFUL, ['<tool_call>\n{"x', CALL, "</tool_call>"]),
    ("llama3", STRICT, [LLAMA, LLAMA, ""]),
    ("mistral", STRICT, ['[TOOL_CALLS]weather[ARGS]{"t', ARGUMENTS, "[TOOL_CALLS]climate[ARGS]{}", CALL, ""]),
]


def record(template, fields, texts):
    tokenizer = PieceTokenizer(SPECIAL, TEMPLATES[template])
    job = make_job(tokenizer, **{"tools": TOOLS} | fields)
    generation, log = job.start(), []
    [sequence] = generation.sequences(1, "")
    for text in texts:
        parts = re.split(f"({'|'.join(map(re.escape, SPECIAL))})", text)
        pieces = [piece for part in parts for piece in ([part] if part in SPECIAL else re.findall("(?s).{1,4}", part))]
        for token_id in [*tokenizer.ids(*pieces), END_ID]:
            if not generation.is_finished(sequence.id):
                log += filter(None, [generation.feed(Update(sequence.id, [token_id]))])
        sequence = generation.follow_up(sequence.id)
    resumed = [job.start(log[:cut]).sequences(1, "")[0] for cut in range(len(log))]
    return {
        "pieces": [piece.decode() for piece in tokenizer._pieces],
        "special": SPECIAL,
        "request": json.loads(job.request.to_json()),
        "plan": json.loads(job.plan.to_json()),
        "log": [[entry.token_ids, entry.event.model_dump(exclude_none=True)] for entry in log],
        "resumed": [[tokenizer.decode(each.output_ids), each.grammar and each.grammar_from] for each in resumed],
        "choice": json.loads(generation.output().choices[0].to_json()),
    }


if __name__ == "__main__":
    print("[\n" + ",\n".join(json.dumps(record(*case), separators=(",", ":")) for case in CASES) + "\n]")
