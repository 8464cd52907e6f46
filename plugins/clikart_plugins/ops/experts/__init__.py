"""The experts of a mixture: products with the weights that a router chose for each token."""
