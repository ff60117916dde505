"""Finding out which plan a real call follows."""
