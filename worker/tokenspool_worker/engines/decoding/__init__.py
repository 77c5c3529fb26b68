"""What engines share about tokens: request checks, logits, sampling and grammars."""
