// Runs every kernel on odd shapes without Python, for the sanitizers and for other CPUs.
// Prints a digest of the bits per instruction set, and fails if they differ.
#include <bit>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <stdexcept>

#include "dispatch.h"
#include "gguf_blocks.h"
#include "program.h"
#include "sampling.h"

using namespace leadout;

namespace {

constexpr int kVocabulary = 45;

class Check {
 public:
  Check(const KernelSet& set, int threads) : cpu_(std::make_shared<Cpu>(set, threads)) {}

  uint64_t run() {
    for (int index = 0; index <= int(Format::Q4_K); ++index) {
      auto format = Format(index);
      Layout layout = layout_of(format);
      int inputs = layout.two_level ? 512 : layout.integer() ? 288 : 277;
      if (format != Format::Q6_0) multiply(format, format, inputs);
      if (layout.zero && !layout.two_level)
        for (Format stored : {Format::F32, Format::BF16, Format::F16}) multiply(stored, format, 77);
    }
    for (int element_bytes : {2, 4})
      for (int head_size : {6, 32, 70}) attend({2, 2, head_size, element_bytes});
    for (int size : {1, 31, 33, 1000}) sample(size);
    return digest_;
  }

 private:
  uint64_t draw() { return mix(1, draws_++); }

  Program::Vector floats(int count, float scale = 1) {
    Program::Vector values(count);
    for (float& value : values) value = scale * float(2 * uniform(1, draws_++) - 1);
    return values;
  }

  std::vector<int> tokens(int count) {
    std::vector<int> ids(count);
    for (int& id : ids) id = int(draw() % kVocabulary);
    return ids;
  }

  void absorb(Values values) {
    for (float value : values) {
      if (!std::isfinite(value)) throw std::runtime_error("a result is not finite");
      digest_ = mix(digest_, std::bit_cast<uint32_t>(value));
    }
  }

  void absorb(const Ranked& ranked) {
    for (int id : ranked.ids) digest_ = mix(digest_, id);
    for (double score : ranked.scores) digest_ = mix(digest_, std::bit_cast<uint64_t>(score));
  }

  void absorb(Program& program, const std::vector<Span>& spans, Program::Register result) {
    Batch batch(spans, program.caches());
    Program::Vector out(batch.scored_rows.size() * program.width(result));
    program.run(batch, {}, {{result, out.data()}});
    absorb(out);
  }

  std::shared_ptr<Matrix> matrix(Format stored, Format held, int outputs, int inputs) {
    size_t row_bytes = stored_row_bytes(stored, inputs);
    std::vector<uint8_t> bytes(outputs * row_bytes);
    // Clearing the top bit of every exponent leaves any float finite and below 2.
    for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = uint8_t(draw() & (i % 2 ? 0xbf : 0xff));
    auto packed = std::make_shared<Matrix>(arena_, held, outputs, inputs);
    if (!packed->pack(*cpu_, stored, bytes.data(), row_bytes))
      throw std::runtime_error("finite weights were refused");
    return packed;
  }

  static Pages pages(const CacheShape& cache, int slots) {
    Pages result;
    for (int page = 0; page < blocks_in(slots); ++page)
      result.buffers.push_back(std::make_shared<Buffer>(cache.page_bytes()));
    return result;
  }

  void multiply(Format stored, Format held, int inputs) {
    Program program(cpu_, {});
    auto table = matrix(stored, held, kVocabulary, inputs);
    int x = program.add_register(inputs, false), scored = program.add_register(inputs, true);
    int out = program.add_register(kVocabulary, true);
    program.embed(x, table, false);
    program.select(scored, x);
    program.multiply(scored, {{table, floats(kVocabulary), out}});
    for (int rows : {1, 2, 3, 7, 13, 26, 37})
      absorb(program, {{tokens(rows), rows, {}, rows, {}}}, out);
  }

  // Two layers that use every step which is not a product. Returns the result's register.
  int record_layers(Program& program) {
    const CacheShape& cache = program.caches()[0];
    int narrow = cache.heads * cache.head_size, wide = 3 * narrow, heads = 3 * cache.heads;
    auto fresh = [&](int width) { return program.add_register(width, false); };
    int x = fresh(wide), a = fresh(wide), b = fresh(wide), out = program.add_register(wide, true);
    int keys = fresh(narrow), values = fresh(narrow), turned = fresh(narrow);
    program.embed(x, matrix(Format::F16, Format::F16, kVocabulary, wide), false);
    for (int layer = 0; layer < cache.layers; ++layer) {
      Program::Vector weight = floats(wide);  // drawn first: the order of arguments is unspecified
      program.normalize(a, x, weight, floats(layer * wide), 1e-5f, layer == 1);
      program.multiply(a, {{matrix(Format::F16, Format::F16, narrow, wide), {}, keys},
                           {matrix(Format::F16, Format::Q4_0, narrow, wide), {}, values}});
      program.normalize_heads(turned, keys, floats(cache.head_size), 1e-6f);
      program.scale(keys, turned, 0.7f);
      program.rotate(turned, keys, cache.head_size, floats(cache.head_size / 2 - layer));
      program.store(turned, values, {0, layer});
      program.attend(b, a, {0, layer}, Sees::Ancestors, 0.2f, floats(layer * heads * 11), 0);
      for (int window : {1, 2, 5, 33}) {  // within a branch, within a page, and across pages
        program.attend(a, b, {0, layer}, Sees::Ancestors, 0.2f, floats(layer * heads * 5), window);
        program.add(b, b, a);
      }
      program.attend(a, b, {0, layer}, Sees::Source, 0.2f, floats(heads * 7), 0);
      program.add(x, a, b);
      for (int kind = 0; kind <= int(Activation::Tanh); ++kind) {
        program.activate(a, b, layer ? b : Program::kNone, Activation(kind));
        program.add(x, x, a);
      }
    }
    int joined = fresh(narrow + wide);
    program.join(joined, keys, x);
    program.multiply(joined, {{matrix(Format::F16, Format::Q8_0, wide, narrow + wide), {}, a}});
    program.select(out, a);
    return out;
  }

  void attend(CacheShape cache) {
    Program program(cpu_, {cache});
    int out = record_layers(program);
    Pages source = pages(cache, 35), own = pages(cache, 100), other = pages(cache, 3);
    absorb(program, {{tokens(35), 1, {source}, 35, {}, source, 35}}, out);
    absorb(program, {{tokens(30), 0, {own}, 30, {}, source, 35}}, out);
    absorb(program,
           {{tokens(8), 8, {own}, 31, {30, 30, 29, 32, 31, 34, -1}, source, 35},
            {tokens(3), 2, {other}, 3, {}, source, 33}},
           out);
    move_slots(*cpu_, cache, own, {32, 34, 36}, 31);
    absorb(program, {{tokens(1), 1, {own}, 35, {}, source, 35}}, out);
    absorb(program, {{tokens(62), 9, {own}, 97, {}, source, 35}},
           out);  // windows leave pages behind
    absorb(program, {{tokens(3), 3, {own}, 97, {96, 40, 98}, source, 35}}, out);
  }

  void sample(int size) {
    Program::Vector logits = floats(size, 8), out(size);
    log_softmax(cpu_->kernels, logits, out.data());
    absorb(out);
    absorb(top(logits, 5));
    for (Truncation cut : {Truncation{0, 0, 1, 0}, {1, 0, 1, 0}, {0.7, 20, 0.9, 0.05}}) {
      distribution(cpu_->kernels, logits, cut, out.data());
      absorb(out);
      absorb(gumbel_top(out, draw(), 3));
    }
  }

  std::shared_ptr<Cpu> cpu_;
  Arena arena_;
  uint64_t draws_ = 0, digest_ = 0;
};

}  // namespace

int main() {
  std::vector<uint64_t> digests;
  for (const KernelSet* set : runnable_kernel_sets()) {
    digests.push_back(Check(*set, digests.empty() ? 3 : 1).run());
    std::printf("%016" PRIx64 " %s\n", digests.back(), set->name);
    if (digests.back() != digests.front()) return 1;
  }
  return 0;
}
