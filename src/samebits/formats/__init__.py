"""Number formats, arrays of them, and rounding between them."""
