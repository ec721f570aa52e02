"""Each module measures a ratio against a baseline in one run; `make bench` prints them all."""
