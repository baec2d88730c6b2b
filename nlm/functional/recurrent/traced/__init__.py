"""A cell's PyTorch function, turned into the two device functions that the time loop calls.

snapshot   copies the function, so that the numbers it reads from outside stay as they are
tracer     records its ATen ops and those of its backward pass, and registers the result
lowering   runs the recorded ops on symbols
rules      writes each op with a few primitives
symbols    finds which blocks of the kernel the elements of a tensor are
program    collects the primitives, and prints them as Triton
"""
