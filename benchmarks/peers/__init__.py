"""leadout beside llama.cpp, transformers and CTranslate2."""
