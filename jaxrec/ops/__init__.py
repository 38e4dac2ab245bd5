"""Array kernels. Axis names: B batch, L length, R rows, D width, I items."""
