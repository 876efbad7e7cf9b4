"""What makes each kind of device fast: overrides of the primitives, and compiled kernels."""
