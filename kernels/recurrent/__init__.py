"""Kernels of recurrent cells: one step, or a walk through a whole sequence."""
