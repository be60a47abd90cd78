"""From traced work to a Program: fusion, buffers, and one module for each family of kernels."""
