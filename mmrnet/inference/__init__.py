"""Running a model: runtimes, 8-bit quantisation and the one scorer."""
