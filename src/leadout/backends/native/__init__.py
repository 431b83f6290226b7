"""Models on leadout's own kernels."""
