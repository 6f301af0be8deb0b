"""A StableHLO file from any producer, made into a module that XlaCallModule can call."""
