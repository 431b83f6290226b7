// Prints what llama.cpp computes, for the tests to compare with.
//   probe logits FILE < ids    float32 logits after each of the ids
//   probe tokenize FILE < texts    a line of ids for each text; a NUL ends each text
#include <llama.h>

#include <cstdio>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

static void tokenize(const llama_vocab* vocab) {
  for (std::string text; std::getline(std::cin, text, '\0');) {
    std::vector<llama_token> ids(text.size() + 8);
    ids.resize(llama_tokenize(vocab, text.data(), text.size(), ids.data(), ids.size(), true, true));
    for (llama_token id : ids) std::cout << id << ' ';
    std::cout << '\n';
  }
}

static int print_logits(llama_model* model) {
  const std::vector<llama_token> ids(std::istream_iterator<llama_token>(std::cin), {});
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = 512;
  settings.n_threads = settings.n_threads_batch = 1;
  settings.type_k = settings.type_v = GGML_TYPE_F32;
  settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, settings);
  llama_batch batch = llama_batch_init(ids.size(), 0, 1);
  for (llama_token id : ids) {
    const int row = batch.n_tokens++;
    batch.token[row] = id;
    batch.pos[row] = row;
    batch.n_seq_id[row] = 1;
    batch.seq_id[row][0] = 0;
    batch.logits[row] = true;
  }
  if (!context || llama_decode(context, batch)) return 1;
  const size_t values = ids.size() * llama_vocab_n_tokens(llama_model_get_vocab(model));
  return std::fwrite(llama_get_logits(context), sizeof(float), values, stdout) != values;
}

int main(int count, char** arguments) {
  if (count != 3) return 2;
  llama_backend_init();
  llama_model_params settings = llama_model_default_params();
  settings.vocab_only = std::string(arguments[1]) == "tokenize";
  llama_model* model = llama_model_load_from_file(arguments[2], settings);
  if (!model) return 1;
  if (!settings.vocab_only) return print_logits(model);
  tokenize(llama_model_get_vocab(model));
}
