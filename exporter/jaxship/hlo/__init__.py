"""StableHLO modules: helpers, passes and the gate."""
