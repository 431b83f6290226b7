"""Models on leadout's own CPU kernels."""
