"""The public functions: short drivers over the stages of `pipeline`."""
