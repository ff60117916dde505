"""Source for a program under a schedule, for each kind of GPU. Its headers are in ../include."""
