// Runs every kernel on odd shapes without Python, for the sanitizers and for other CPUs.
// Prints a digest of the bits per instruction set, and fails if they differ.
#include <bit>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <stdexcept>

#include "dispatch.h"
#include "flat_batch.h"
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
    for (int index = 0; index < kFormats; ++index) {
      auto format = Format(index);
      Layout layout = layout_of(format);
      int inputs = layout.two_level ? 512 : layout.integer() ? 288 : 277;
      if (format != Format::Q6_0) multiply(format, format, inputs);
      if (layout.symmetric())
        for (Format stored : {Format::F32, Format::BF16, Format::F16}) multiply(stored, format, 77);
    }
    for (Format format : {Format::BF16, Format::Q4_K}) multiply(format, format, 256, {170});
    for (int element_bytes : {1, 2, 4})
      for (int head_size : {6, 32, 70}) attend({2, 2, head_size, element_bytes});
    for (bool clamped : {false, true}) mix_experts(clamped);
    for (RecurrentShape shape : {RecurrentShape{2, 2, 6, 14, 38, 4}, {1, 1, 1, 64, 32, 1}})
      recur(shape);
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
    Batch batch(spans, program.shapes());
    Program::Vector out(batch.scored.rows.size() * program.width(result));
    program.run(batch, {}, {{result, out.data()}});
    absorb(out);
    FlatBatch(batch, program.shapes(), {kVocabulary, 200, false, {}});  // for the sanitizers
  }

  std::shared_ptr<Matrix> matrix(Format stored, Format held, int outputs, int inputs) {
    size_t row_bytes = stored_row_bytes(stored, inputs);
    std::vector<uint8_t> bytes(outputs * row_bytes);
    // Clearing the top bit of every exponent leaves any float finite and below 2.
    for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = uint8_t(draw() & (i % 2 ? 0xbf : 0xff));
    if (stored == Format::MXFP4)
      for (size_t i = 0; i < bytes.size(); i += 17) bytes[i] = 120 + bytes[i] % 8;
    auto packed = std::make_shared<Matrix>(arena_, held, outputs, inputs);
    if (!packed->pack(*cpu_, stored, bytes.data(), row_bytes))
      throw std::runtime_error("finite weights were refused");
    return packed;
  }

  Linear linear(Format held, int outputs, int inputs) {
    auto weights = matrix(Format::F16, held, outputs, inputs);
    return {weights, floats(outputs)};
  }

  static Pages new_pages(size_t bytes, int count) {
    Pages result{std::make_shared<PageDirectory>(bytes)};
    for (int page = 0; page < count; ++page)
      result.numbers.push_back(result.pool->add(std::make_shared<Buffer>(bytes)));
    return result;
  }

  static Pages pages(const CacheShape& cache, int slots) {
    return new_pages(cache.page_bytes(), blocks_in(slots));
  }

  // The default row counts reach every tile, and the loop for prefill.
  void multiply(Format stored, Format held, int inputs,
                std::vector<int> counts = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 13, 26, 37}) {
    Program program(cpu_, {});
    auto table = matrix(stored, held, kVocabulary, inputs);
    int x = program.add_register(inputs, false), scored = program.add_register(inputs, true);
    int out = program.add_register(kVocabulary, true);
    program.embed(x, table, false);
    program.select(scored, x);
    program.multiply(scored, {{{table, floats(kVocabulary)}, out}});
    for (int rows : counts) absorb(program, {{tokens(rows), rows, {}, rows, {}}}, out);
  }

  // Two layers that use every step which is not a product. Returns the result's register.
  int record_layers(Program& program) {
    const CacheShape& cache = program.shapes().attention[0];
    int narrow = cache.heads * cache.head_size, wide = 3 * narrow, heads = 3 * cache.heads;
    auto fresh = [&](int width) { return program.add_register(width, false); };
    int x = fresh(wide), a = fresh(wide), b = fresh(wide), out = program.add_register(wide, true);
    int keys = fresh(narrow), values = fresh(narrow), turned = fresh(narrow);
    program.embed(x, matrix(Format::F16, Format::F16, kVocabulary, wide), false);
    for (int layer = 0; layer < cache.layers; ++layer) {
      Program::Vector weight = floats(wide);  // drawn first: the order of arguments is unspecified
      program.normalize(a, x, weight, floats(layer * wide), 1e-5f, layer == 1);
      program.multiply(a, {{linear(Format::F16, narrow, wide), keys},
                           {linear(Format::Q4_0, narrow, wide), values}});
      program.normalize_heads(turned, keys, floats(cache.head_size), 1e-6f);
      program.scale(keys, turned, 0.7f);
      program.rotate(turned, keys, cache.head_size, floats(cache.head_size / 2 - layer));
      program.store(turned, values, {0, layer});
      program.attend(b, a, {0, layer}, Sees::Ancestors, 0.2f, floats(layer * heads * 11), 0, {});
      for (int window : {1, 2, 5, 33}) {  // within a branch, within a page, and across pages
        program.attend(a, b, {0, layer}, Sees::Ancestors, 0.2f, floats(layer * heads * 5), window,
                       Program::Vector(heads, 0.5f));
        program.add(b, b, a);
      }
      program.attend(a, b, {0, layer}, Sees::Source, 0.2f, floats(heads * 7), 0, {});
      program.add(x, a, b);
      for (int kind = 0; kind <= int(Activation::Sigmoid); ++kind) {
        program.activate(a, b,
                         layer || Activation(kind) == Activation::Sigmoid ? b : Program::kNone,
                         Activation(kind));
        program.add(x, x, a);
      }
    }
    int joined = fresh(narrow + wide);
    program.join(joined, keys, x);
    program.multiply(joined, {{linear(Format::Q8_0, wide, narrow + wide), a}});
    int one = fresh(1);
    program.columns(one, joined, narrow + 1);
    program.scale_rows(b, a, one);
    int factors = fresh(2);
    program.columns(factors, joined, 3);
    program.convolve_rows(x, b, factors, {floats(wide), floats(wide)});
    program.scale_by_position(a, x, 7, 0.1);
    program.select(out, a);
    return out;
  }

  void attend(CacheShape cache) {
    Program program(cpu_, {{cache}});
    int out = record_layers(program);
    Pages source = pages(cache, 35), own = pages(cache, 100), other = pages(cache, 3);
    absorb(program, {{tokens(35), 1, {source}, 35, {}, {source}, 35}}, out);
    absorb(program, {{tokens(30), 0, {own}, 30, {}, {source}, 35}}, out);
    absorb(program,
           {{tokens(8), 8, {own}, 31, {30, 30, 29, 32, 31, 34, -1}, {source}, 35},
            {tokens(3), 2, {other}, 3, {}, {source}, 33}},
           out);
    move_slots(*cpu_, cache, own, {32, 34, 36}, 31);
    absorb(program, {{tokens(1), 1, {own}, 35, {}, {source}, 35}}, out);
    absorb(program, {{tokens(62), 9, {own}, 97, {}, {source}, 35}},
           out);  // windows leave pages behind
    absorb(program, {{tokens(3), 3, {own}, 97, {96, 40, 98}, {source}, 35}}, out);
  }

  void mix_experts(bool clamped) {
    constexpr int kWidth = 70, kInner = 45, kExperts = 37;
    Format format = clamped ? Format::Q4_0 : Format::F16;
    std::vector<Expert> each;
    for (int expert = 0; expert < kExperts; ++expert)
      each.push_back({linear(format, kInner, kWidth), linear(format, kInner, kWidth),
                      linear(format, kWidth, kInner), 0.5f});
    Program program(cpu_, {});
    int x = program.add_register(kWidth, true), out = program.add_register(kWidth, true);
    int logits = program.add_register(kExperts, true);
    program.embed(x, matrix(Format::F16, Format::F16, kVocabulary, kWidth), false);
    program.multiply(x, {{linear(Format::F16, kExperts, kWidth), logits}});
    program.mix_experts(
        out, x, logits,
        std::make_shared<Experts>(each, 3, clamped, Activation::Silu, clamped, 1.7f));
    for (int scored : {0, 1, 5, 60}) absorb(program, {{tokens(60), scored, {}, 60, {}}}, out);
  }

  void recur(RecurrentShape shape) {
    Program program(cpu_, {{}, shape});
    int heads = shape.value_heads, width = heads * shape.value_size;
    int channels = program.add_register(shape.channels(), false),
        rates = program.add_register(heads, false);
    int mixed = program.add_register(width, false), out = program.add_register(width, true);
    program.embed(channels, matrix(Format::F16, Format::F16, kVocabulary, shape.channels()), false);
    program.columns(rates, channels, 3);
    std::vector<Program::Vector> taps;
    for (int tap = 0; tap < shape.taps; ++tap) taps.push_back(floats(shape.channels()));
    Program::Vector log_rates = floats(heads), biases = floats(heads);
    for (int layer = 0; layer < shape.layers; ++layer)
      program.recur(mixed, channels, rates, rates, layer, taps, log_rates, biases, layer == 1);
    program.select(out, mixed);

    Pages state = new_pages(4 * shape.layers * shape.state_floats(), 2);
    Pages snapshot{state.pool, 0, {state.numbers[1]}};
    Pages inputs = new_pages(4 * shape.layers * shape.input_floats(), 8), fewer = inputs;
    fewer.numbers.pop_back();
    auto run = [&](int count, int trunk, std::vector<int> parents, RecurrentSpan recurrent) {
      absorb(program, {{tokens(count), count, {}, trunk, parents, {}, 0, recurrent}}, out);
    };
    run(16, 11, {9, 10, 10, 11, 12}, {state, 0, 9, fewer, {{2, snapshot.numbers[0]}}});
    run(1, 11, {9, 10, 10, 11, 12, 15}, {state, 9, 10, inputs});
    run(3, 5, {}, {snapshot, 2, 5});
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
