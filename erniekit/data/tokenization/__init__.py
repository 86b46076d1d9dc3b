"""The tokenizer and chat template, and parsing what a model writes."""
