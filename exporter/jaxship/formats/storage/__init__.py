"""Writing files durably, and making a version appear whole."""
