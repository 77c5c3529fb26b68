"""From output token ids to text: the detokenizer, stop strings and reasoning."""
