"""From output token ids to text: the detokenizer, stop strings, output formats and the transcript."""
