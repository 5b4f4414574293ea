"""How kernels become machine code: the compiler pipeline, the disk cache and worker processes."""
