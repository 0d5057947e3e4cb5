"""Voxels on grids, and what can be done with them without knowing a model."""
