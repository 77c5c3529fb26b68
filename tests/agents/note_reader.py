"""A scripted model that reads a note with the agent's shell tool, and then answers with the password in it."""

import json
import re
from dataclasses import replace

from tests.support import scripted_engine
from tests.support.scripted_engine import END, Script, ScriptedEngine

# Makes the call and the answer long enough to kill a worker in.
PADDING = "and so on " * 12
# Each agent's shell tool, and the name of its argument.
SHELLS = {"Bash": "command", "exec_command": "cmd"}


def answer(password):
    return f"It is {password}, {PADDING}to the end."


class NoteReader(ScriptedEngine):
    def prepare(self, request):
        prompt = bytes(token for token in request.prompt_ids if token < END).decode()
        if password := re.search(r"password-\w+", prompt):
            output = answer(password[0])
        else:
            tool = next(name for name in SHELLS if f'"name": "{name}"' in prompt)
            call = {"name": tool, "arguments": {SHELLS[tool]: f"cat note.txt && echo {PADDING}"}}
            output = f"<think>The note has it.</think>Let me look.<tool_call>\n{json.dumps(call)}\n</tool_call>"
        script = Script(request)
        script.say = [*output.encode(), END]
        return script


def load(settings):
    return replace(scripted_engine.load(settings), engine=NoteReader(settings.engine_option))
