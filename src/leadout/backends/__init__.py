"""What runs a model: leadout's own kernels, or torch."""
