"""Check a transcript of a model's generation by its bits. docs/verify.md is the guide."""
