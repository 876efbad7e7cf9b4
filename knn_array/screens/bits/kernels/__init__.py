"""Source that is compiled. Only `layout` is imported by the process that runs the kernels."""
