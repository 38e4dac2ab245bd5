"""Neighbourhood models: item-based and user-based k-nearest neighbours, EASE and a spectral filter."""
