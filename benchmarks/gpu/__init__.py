"""Every check and benchmark that needs an NVIDIA GPU. scripts/test-gpu runs them."""
