#include "program.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "float_mode.h"
#include "scalar_math.h"

namespace leadout {
namespace {

void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

void pad(Program::Vector& vector, int width, bool optional) {
  if (optional && vector.empty()) return;
  require(int(vector.size()) == width, "a vector has the wrong length");
  vector.resize(blocks_in(width) * kBlock);
}

const float* or_null(const Program::Vector& vector) {
  return vector.empty() ? nullptr : vector.data();
}

size_t floats_in(Rows rows) { return size_t(blocks_in(rows.width)) * kBlock * rows.count; }

}  // namespace

Program::Program(std::shared_ptr<Cpu> cpu, std::vector<CacheShape> caches)
    : cpu_(std::move(cpu)),
      kernels_(cpu_->kernels),
      caches_(std::move(caches)),
      scratch_(cpu_->pool.size()) {}

Program::Register Program::add_register(int width, bool scored) {
  require(width > 0, "a register needs a width");
  registers_.push_back({width, scored, {}});
  return int(registers_.size()) - 1;
}

void Program::expect(Register index, int width, bool scored) const {
  require(registers_.at(index).width == width && registers_[index].scored == scored,
          "a register has the wrong shape");
}

void Program::expect_alike(Register a, Register b) const {
  expect(a, width(b), registers_.at(b).scored);
}

void Program::expect_heads(Register index, int head_size) const {
  require(head_size > 0 && head_size <= kMaxHeadSize && width(index) % head_size == 0,
          "these rows are not whole heads");
}

CacheShape Program::cache_of(CacheLayer where) const {
  require(size_t(where.group) < caches_.size() && where.layer >= 0 &&
              where.layer < caches_[where.group].layers,
          "the cache has no such layer");
  return caches_[where.group];
}

// Calls work(first, last) over [0, items), on several threads if there are floats enough to pay.
template <class Work>
void Program::share(int items, size_t floats, Work work) {
  int tasks = int(std::min<size_t>({size_t(items), floats / 4096, size_t(cpu_->pool.size()) * 4}));
  if (tasks <= 1) return work(0, items);
  cpu_->pool.run(tasks, [&](int task, int) {
    work(int(int64_t(items) * task / tasks), int(int64_t(items) * (task + 1) / tasks));
  });
}

void Program::embed(Register out, std::shared_ptr<Matrix> table, bool by_position) {
  expect(out, table->weights().inputs, false);
  steps_.push_back([=, this](const Batch& batch) {
    auto index = [&](int row) { return by_position ? batch.own[row].position : batch.tokens[row]; };
    for (int row = 0; row < rows(out).count; ++row)
      require(index(row) >= 0 && index(row) < table->weights().outputs,
              "a token or position lies outside its table");
    share(rows(out).count, 8 * floats_in(rows(out)), [&](int first, int last) {
      for (int row = first; row < last; ++row)
        kernels_.read_row(table->weights(), index(row), rows(out), row);
    });
  });
}

void Program::normalize(Register out, Register in, Vector weight, Vector bias, float epsilon,
                        bool centered) {
  expect_alike(out, in);
  pad(weight, width(in), false), pad(bias, width(in), true);
  steps_.push_back([=, this](const Batch&) {
    share(rows(in).count, floats_in(rows(in)), [&](int first, int last) {
      for (int row = first; row < last; ++row)
        kernels_.normalize(rows(in), rows(out), row, weight.data(), or_null(bias), epsilon,
                           centered);
    });
  });
}

void Program::normalize_heads(Register out, Register in, Vector weight, float epsilon) {
  int head_size = int(weight.size());
  expect_heads(in, head_size), expect_alike(out, in);
  pad(weight, head_size, false);
  steps_.push_back([=, this](const Batch&) {
    share(rows(in).count, floats_in(rows(in)), [&](int first, int last) {
      for (int row = first; row < last; ++row)
        kernels_.normalize_heads(rows(in), rows(out), row, head_size, weight.data(), epsilon);
    });
  });
}

void Program::multiply(Register in, std::vector<Product> products) {
  for (Product& product : products) {
    const Weights& weights = product.matrix->weights();
    require(width(in) == weights.inputs && product.out != in, "a matrix does not fit its input");
    expect(product.out, weights.outputs, registers_[in].scored);
    pad(product.bias, weights.outputs, true);
  }
  steps_.push_back([=, this](const Batch&) { run_products(rows(in), products); });
}

void Program::run_products(Rows in, const std::vector<Product>& products) {
  if (in.count == 0) return;
  int panels = 0;
  size_t bytes = 0;
  bool integer = false;
  for (const Product& product : products) {
    panels += blocks_in(product.matrix->weights().outputs);
    bytes += product.matrix->bytes();
    integer |= layout_of(product.matrix->weights().format).integer();
  }
  if (integer)
    share(blocks_in(in.width), floats_in(in),
          [&](int first, int last) { kernels_.quantize_rows(in, quantized_, first, last); });
  // Small tasks keep the threads level. Many rows want several panels to share their activations.
  int together = in.count > kManyRows ? std::clamp(panels / (4 * cpu_->pool.size()), 1, 8)
                                      : int(std::max<size_t>(1, size_t{32768} * panels / bytes));
  cpu_->pool.run((panels + together - 1) / together, [&](int task, int) {
    int first = task * together;
    for (const Product& product : products) {
      const Weights& weights = product.matrix->weights();
      int own = blocks_in(weights.outputs);
      int from = std::max(first, 0), to = std::min(first + together, own);
      if (from < to)
        kernels_.multiply(weights, or_null(product.bias), in, quantized_, rows(product.out), from,
                          to);
      first -= own;
    }
  });
}

void Program::activate(Register out, Register in, Register times, Activation kind) {
  expect_alike(out, in);
  if (times != kNone) expect_alike(times, in);
  steps_.push_back([=, this](const Batch&) {
    share(blocks_in(width(in)), 2 * floats_in(rows(in)), [&](int first, int last) {
      kernels_.activate(kind, rows(in).block(first, 0),
                        times == kNone ? nullptr : rows(times).block(first, 0),
                        rows(out).block(first, 0), size_t(last - first) * rows(in).count * kBlock);
    });
  });
}

void Program::add(Register out, Register a, Register b) {
  expect_alike(out, a), expect_alike(b, a);
  steps_.push_back([=, this](const Batch&) {
    share(blocks_in(width(a)), floats_in(rows(a)), [&](int first, int last) {
      kernels_.add(rows(a).block(first, 0), rows(b).block(first, 0), rows(out).block(first, 0),
                   size_t(last - first) * rows(a).count * kBlock);
    });
  });
}

void Program::join(Register out, Register left, Register right) {
  expect(left, width(out) - width(right), registers_.at(out).scored);
  expect(right, width(right), registers_[out].scored);
  steps_.push_back([=, this](const Batch&) {
    auto at = [&](Register index, int row, int column) -> float& {
      return rows(index).block(column / kBlock, row)[column % kBlock];
    };
    int split = width(left), end = width(out);
    for (int row = 0; row < rows(out).count; ++row)
      for (int i = 0; i < blocks_in(end) * kBlock; ++i)
        at(out, row, i) = i < split ? at(left, row, i) : i < end ? at(right, row, i - split) : 0;
  });
}

void Program::scale(Register out, Register in, float factor) {
  expect_alike(out, in);
  steps_.push_back([=, this](const Batch&) {
    share(blocks_in(width(in)), floats_in(rows(in)), [&](int first, int last) {
      kernels_.scale(rows(in).block(first, 0), factor, rows(out).block(first, 0),
                     size_t(last - first) * rows(in).count * kBlock);
    });
  });
}

void Program::rotate(Register out, Register in, int head_size, Vector frequencies) {
  int pairs = int(frequencies.size());
  require(2 * pairs <= head_size, "a head has at most one frequency per pair");
  expect_heads(in, head_size), expect(in, width(out), false), expect_alike(out, in);
  size_t table = 0;  // steps with the same frequencies share their turns
  while (table < rotaries_.size() && rotaries_[table].frequencies != frequencies) ++table;
  if (table == rotaries_.size()) rotaries_.push_back({std::move(frequencies), {}});
  steps_.push_back([=, this](const Batch&) {
    share(rows(in).count, floats_in(rows(in)), [&](int first, int last) {
      for (int row = first; row < last; ++row)
        kernels_.rotate(rows(in), rows(out), row, head_size, pairs,
                        rotaries_[table].turns.data() + size_t(row) * 2 * pairs);
    });
  });
}

void Program::store(Register keys, Register values, CacheLayer where) {
  CacheShape cache = cache_of(where);
  expect(keys, cache.heads * cache.head_size, false), expect_alike(values, keys);
  steps_.push_back([=, this](const Batch& batch) {
    share(cache.heads, 16 * floats_in(rows(keys)), [&](int first, int last) {
      for (int head = first; head < last; ++head)
        for (const Batch::Stretch& span : batch.stretches)
          kernels_.store(cache, where.layer, head, rows(keys), rows(values),
                         span.pages[where.group], batch.own.data(), span.first, span.last);
    });
  });
}

void Program::attend(Register out, Register queries, CacheLayer where, Sees sees, float scale,
                     Vector bias, int window) {
  CacheShape cache = cache_of(where);
  require(window == 0 || (window > 0 && sees == Sees::Ancestors), "a window is over ancestors");
  require(sees == Sees::Ancestors || where.group == 0, "a source has the first cache shape");
  require(width(queries) % (cache.heads * cache.head_size) == 0, "queries must be whole heads");
  expect(queries, width(out), false), expect_alike(out, queries);
  int heads = width(queries) / cache.head_size, per_head = int(bias.size()) / heads;
  require(bias.empty() || (bias.size() % heads == 0 && per_head % 2), "a bias has the wrong shape");
  steps_.push_back([=, this](const Batch& batch) {
    require(sees == Sees::Ancestors || batch.has_sources, "a span has no source to attend to");
    run_attention(batch, {cache, where.layer, heads, scale, or_null(bias), per_head / 2, window},
                  where.group, sees, rows(queries), rows(out));
  });
}

void Program::run_attention(const Batch& batch, const Attention& attention, int group, Sees sees,
                            Rows queries, Rows out) {
  constexpr int kQueriesTogether = 36;  // they read each key once, and their scores stay in cache
  struct Piece {
    int first, last;
    PageTable pages;
  };
  const CacheShape& cache = attention.cache;
  const Place* places = (sees == Sees::Ancestors ? batch.own : batch.source).data();
  int sharing = attention.query_heads / cache.heads;
  int together = std::max(1, kQueriesTogether / sharing), most_rows = 0, most_slots = 0;
  std::vector<Piece> pieces;
  for (const Batch::Stretch& span : batch.stretches) {
    PageTable pages = sees == Sees::Ancestors ? span.pages[group] : span.source_pages;
    for (int row = span.first; row < span.last; ++row) {
      View view(places[row], attention.window);
      require(view.first_slot() >= pages.first * kBlock, "a row sees a page that was dropped");
      most_slots = std::max(most_slots, view.end_slot() - pages.first * kBlock);
    }
    most_rows = std::max(most_rows, std::min(together, span.last - span.first));
    for (int first = span.first; first < span.last; first += together)
      pieces.push_back({first, std::min(first + together, span.last), pages});
  }
  size_t floats = attention_scratch(most_rows * sharing, cache.head_size, most_slots) + 16;
  for (Vector& scratch : scratch_)
    if (scratch.size() < floats) scratch.resize(floats);
  int count = int(pieces.size());
  cpu_->pool.run(cache.heads * count, [&](int task, int thread) {
    float* scratch = scratch_[thread].data();
    scratch += -reinterpret_cast<uintptr_t>(scratch) % 64 / sizeof(float);
    auto [first, last, pages] = pieces[task % count];
    kernels_.attend(attention, task / count, queries, out, pages, places, first, last, scratch);
  });
}

void Program::select(Register out, Register in) {
  expect(in, width(out), false), expect(out, width(in), true);
  steps_.push_back([=, this](const Batch& batch) {
    for (int block = 0; block < blocks_in(width(in)); ++block)
      for (int row = 0; row < rows(out).count; ++row)
        std::memcpy(rows(out).block(block, row), rows(in).block(block, batch.scored_rows[row]),
                    kBlock * sizeof(float));
  });
}

void Program::prepare(const Batch& batch) {
  size_t floats = 0, widest = 0;
  for (Slot& slot : registers_) {
    slot.rows = {nullptr, int((slot.scored ? batch.scored_rows : batch.tokens).size()), slot.width};
    floats += floats_in(slot.rows);
    widest = std::max(widest, floats_in(slot.rows));
  }
  size_t bytes = floats * sizeof(float) + widest / kBlock * sizeof(QuantizedBlock);
  if (!workspace_ || workspace_->size() < bytes) workspace_ = std::make_unique<Buffer>(bytes);
  float* next = reinterpret_cast<float*>(workspace_->data());
  for (Slot& slot : registers_) slot.rows.data = next, next += floats_in(slot.rows);
  quantized_ = reinterpret_cast<QuantizedBlock*>(next);

  for (auto& [frequencies, turns] : rotaries_) {
    size_t pairs = frequencies.size();
    turns.resize(batch.own.size() * 2 * pairs);
    for (size_t row = 0; row < batch.own.size(); ++row)
      for (size_t i = 0; i < pairs; ++i)  // the angle is rounded to f32, as it was in training
        cosine_and_sine(float(batch.own[row].position) * frequencies[i], turns[2 * row * pairs + i],
                        turns[(2 * row + 1) * pairs + i]);
  }
}

void Program::run(const Batch& batch, const std::vector<Outside<const float>>& inputs,
                  const std::vector<Outside<float>>& results) {
  std::lock_guard lock(running_);
  StandardFloatMode mode;
  prepare(batch);
  auto each_block = [&](Register index, auto copy) {
    Rows own = rows(index);
    share(blocks_in(own.width), floats_in(own), [&](int first, int last) {
      for (int block = first; block < last; ++block)
        for (int row = 0; row < own.count; ++row)
          copy(own.block(block, row), size_t(row) * own.width + block * kBlock,
               least(kBlock, own.width - block * kBlock));
    });
  };
  for (const auto& input : inputs)
    each_block(input.index, [&](float* block, size_t at, int count) {
      std::fill(std::copy_n(input.data + at, count, block), block + kBlock, 0.0f);
    });
  for (const auto& step : steps_) step(batch);
  for (const auto& result : results)
    each_block(result.index, [&](float* block, size_t at, int count) {
      std::copy_n(block, count, result.data + at);
    });
}

}  // namespace leadout
