"""The C kernels, their build, and the faster training passes that run on them."""
