"""Breaking our own code on purpose, to show that the tests notice."""
