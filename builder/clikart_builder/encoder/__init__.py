"""Makes the graph of an encoder-decoder's encoder, and finds the inputs that it takes."""
