"""Cases that are drawn from a seed, so that nothing has been tuned to them."""
