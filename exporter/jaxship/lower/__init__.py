"""From steps to StableHLO, with lowerings that replace JAX's."""
