"""What each matrix instruction computes, as validated data."""
