"""Any transformers model behind the Model protocol. Only its modules import torch."""
