"""What a model keeps of a sequence between passes."""
