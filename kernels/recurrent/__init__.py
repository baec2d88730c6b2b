"""Kernels of recurrent cells: one step, or the time loop over a whole sequence."""
