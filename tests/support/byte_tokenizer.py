"""A tokenizer with no dependencies: ids 0 to 255 are bytes, and 256 is the end token."""

END_ID = 256
END_TOKEN = "<|end|>"
VOCAB_SIZE = 257


class ByteTokenizer:
    fingerprint = "bytes"
    end_ids = frozenset({END_ID})
    chat_template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}<assistant>"
    turn_ends = ()

    def encode(self, text, *, add_special_tokens):
        return list(text.encode())

    def decode(self, token_ids):
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def token_bytes(self, token_id):
        if token_id < END_ID:
            return bytes([token_id])
        return END_TOKEN.encode() if token_id == END_ID else b""

    def is_special(self, token_id):
        return token_id == END_ID

    def token_id(self, token):
        if token == END_TOKEN:
            return END_ID
        data = token.encode()
        return data[0] if len(data) == 1 else None

    def render_chat(self, messages, variables):
        return "".join(f"<{message['role']}>{message['content']}\n" for message in messages) + "<assistant>"
