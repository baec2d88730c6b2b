"""The fallback of each launcher in `nlm.kernels.head`, where the meanings are written.

They work in place on blocks that the caller reuses, and keep their own temporaries to a tile of
classes. On a CPU the plain formula spends a third of its time faulting in the pages of four N
x V tensors.
"""
