"""Follow the arrays of a recording from the entry that makes each to those that read it."""
