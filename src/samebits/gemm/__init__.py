"""Matrix products as users call them."""
