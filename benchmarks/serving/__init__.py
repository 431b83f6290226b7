"""`leadout serve` under load: beside the library, plain decoding and llama.cpp."""
