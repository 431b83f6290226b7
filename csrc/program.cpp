#include "program.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "attention_tasks.h"
#include "checks.h"
#include "float_mode.h"
#include "shared/scalar_math.h"

namespace leadout {
namespace {

// Also clears the padding of `to`.
void copy_columns(Rows from, int source, Rows to, int target, int count) {
  for (int done = 0, length; done < count; done += length) {
    int here = source + done, there = target + done;
    length = std::min({count - done, kBlock - here % kBlock, kBlock - there % kBlock});
    for (int row = 0; row < to.count; ++row)
      std::copy_n(from.block(here / kBlock, row) + here % kBlock, length,
                  to.block(there / kBlock, row) + there % kBlock);
  }
  for (int row = 0; to.width % kBlock && row < to.count; ++row)
    std::fill_n(to.block(to.width / kBlock, row) + to.width % kBlock, kBlock - to.width % kBlock,
                0);
}

}  // namespace

Program::Program(std::shared_ptr<Cpu> cpu, StateShapes shapes)
    : cpu_(std::move(cpu)), kernels_(cpu_->kernels), shapes_(std::move(shapes)) {}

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
  require(size_t(where.group) < shapes_.attention.size() && where.layer >= 0 &&
              where.layer < shapes_.attention[where.group].layers,
          "the cache has no such layer");
  return shapes_.attention[where.group];
}

void Program::embed(Register out, std::shared_ptr<Matrix> table, bool by_position) {
  expect(out, table->weights().inputs, registers_.at(out).scored);
  steps_.push_back([=, this](const Batch& batch) {
    const RowSet& set = rows_of(out, batch);
    auto index = [&](int row) { return by_position ? set.own[row].position : set.tokens[row]; };
    for (int row = 0; row < rows(out).count; ++row)
      require(index(row) >= 0 && index(row) < table->weights().outputs,
              "a token or position lies outside its table");
    cpu_->share(rows(out).count, 8 * floats_in(rows(out)), [&](int first, int last) {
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
    cpu_->share(rows(in).count, floats_in(rows(in)), [&](int first, int last) {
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
    cpu_->share(rows(in).count, floats_in(rows(in)), [&](int first, int last) {
      for (int row = first; row < last; ++row)
        kernels_.normalize_heads(rows(in), rows(out), row, head_size, weight.data(), epsilon);
    });
  });
}

void Program::multiply(Register in, std::vector<Product> products) {
  for (const auto& [layer, out] : products) {
    require(width(in) == layer.inputs() && out != in, "a matrix does not fit its input");
    expect(out, layer.outputs(), registers_[in].scored);
  }
  steps_.push_back([=, this](const Batch&) { run_products(rows(in), products); });
}

void Program::run_products(Rows in, const std::vector<Product>& products) {
  std::vector<Multiplication> jobs;
  bool integer = false;
  for (const auto& [layer, out] : products) {
    jobs.push_back({&layer, in, quantized_, rows(out)});
    integer |= layer.integer();
  }
  if (integer)
    cpu_->share(blocks_in(in.width), floats_in(in),
                [&](int first, int last) { kernels_.quantize_rows(in, quantized_, first, last); });
  multiply_all(*cpu_, jobs);
}

void Program::activate(Register out, Register in, Register times, Activation kind) {
  expect_alike(out, in);
  if (times != kNone) expect_alike(times, in);
  steps_.push_back([=, this](const Batch&) {
    cpu_->share(blocks_in(width(in)), 2 * floats_in(rows(in)), [&](int first, int last) {
      kernels_.activate(kind, rows(in).block(first, 0),
                        times == kNone ? nullptr : rows(times).block(first, 0),
                        rows(out).block(first, 0), size_t(last - first) * rows(in).count * kBlock);
    });
  });
}

void Program::add(Register out, Register a, Register b) {
  expect_alike(out, a), expect_alike(b, a);
  steps_.push_back([=, this](const Batch&) {
    cpu_->share(blocks_in(width(a)), floats_in(rows(a)), [&](int first, int last) {
      kernels_.add(rows(a).block(first, 0), rows(b).block(first, 0), rows(out).block(first, 0),
                   size_t(last - first) * rows(a).count * kBlock);
    });
  });
}

void Program::join(Register out, Register left, Register right) {
  expect(left, width(out) - width(right), registers_.at(out).scored);
  expect(right, width(right), registers_[out].scored);
  steps_.push_back([=, this](const Batch&) {
    copy_columns(rows(left), 0, rows(out), 0, width(left));
    copy_columns(rows(right), 0, rows(out), width(left), width(right));
  });
}

void Program::columns(Register out, Register in, int first) {
  expect(in, width(in), registers_.at(out).scored);
  require(first >= 0 && first <= width(in) - width(out), "these columns lie outside their rows");
  steps_.push_back(
      [=, this](const Batch&) { copy_columns(rows(in), first, rows(out), 0, width(out)); });
}

void Program::scale_rows(Register out, Register in, Register factors) {
  expect_alike(out, in), expect(factors, 1, registers_[in].scored);
  steps_.push_back([=, this](const Batch&) {
    for (int row = 0; row < rows(in).count; ++row)
      kernels_.add_scaled_row(rows(in), row, *rows(factors).block(0, row), rows(out), row, true);
  });
}

void Program::scale_by_position(Register out, Register in, int period, double growth) {
  expect_alike(out, in), require(period > 0, "a period must be positive");
  steps_.push_back([=, this](const Batch& batch) {
    for (int row = 0; row < rows(in).count; ++row) {
      double factor = 1 + growth * natural_log(1 + rows_of(in, batch).own[row].position / period);
      kernels_.add_scaled_row(rows(in), row, float(factor), rows(out), row, true);
    }
  });
}

void Program::convolve_rows(Register out, Register in, Register factors, std::vector<Vector> base) {
  const int taps = int(base.size()), columns = width(in);
  expect(in, columns, false), expect_alike(out, in), expect(factors, width(factors), false);
  require(out != in && out != factors, "a convolution cannot run in place");
  require(taps > 0 && width(factors) % taps == 0 && columns % (width(factors) / taps) == 0,
          "these factors are not whole groups for each tap");
  for (const Vector& tap : base) require(int(tap.size()) == columns, "a tap has the wrong width");
  const int groups = width(factors) / taps, group_size = columns / groups;

  steps_.push_back([=, this](const Batch& batch) {
    const Rows from = rows(in), to = rows(out), by = rows(factors);
    auto convolve_block = [&](int block, int row, int reach) {
      float* sums = to.block(block, row);
      std::fill_n(sums, kBlock, 0.0f);
      const int start = block * kBlock, end = std::min(start + kBlock, columns);
      for (int tap = 0; tap < reach; ++tap) {
        const float* values = from.block(block, row - tap);
        for (int column = start; column < end; ++column) {
          int place = tap * groups + column / group_size, lane = column - start;
          float weight = base[tap][column] + by.block(place / kBlock, row)[place % kBlock];
          sums[lane] = std::fma(weight, values[lane], sums[lane]);
        }
      }
    };
    cpu_->share(blocks_in(columns), 8 * floats_in(from), [&](int first, int last) {
      for (int block = first; block < last; ++block)
        for (const RowSet::Stretch& span : batch.all.stretches)
          for (int row = span.first; row < span.last; ++row)
            convolve_block(block, row, std::min(taps, row - span.first + 1));
    });
  });
}

void Program::scale(Register out, Register in, float factor) {
  expect_alike(out, in);
  steps_.push_back([=, this](const Batch&) {
    cpu_->share(blocks_in(width(in)), floats_in(rows(in)), [&](int first, int last) {
      kernels_.scale(rows(in).block(first, 0), factor, rows(out).block(first, 0),
                     size_t(last - first) * rows(in).count * kBlock);
    });
  });
}

void Program::rotate(Register out, Register in, int head_size, Vector frequencies) {
  int pairs = int(frequencies.size());
  require(2 * pairs <= head_size, "a head has at most one frequency per pair");
  expect_heads(in, head_size), expect_alike(out, in);
  size_t table = 0;  // steps with the same frequencies share their turns
  while (table < rotaries_.size() && rotaries_[table].frequencies != frequencies) ++table;
  if (table == rotaries_.size()) rotaries_.push_back({std::move(frequencies), {}});
  steps_.push_back([=, this](const Batch& batch) {
    const std::vector<int>& among_all = rows_of(in, batch).rows;
    cpu_->share(rows(in).count, floats_in(rows(in)), [&](int first, int last) {
      for (int row = first; row < last; ++row)
        kernels_.rotate(rows(in), rows(out), row, head_size, pairs,
                        rotaries_[table].turns.data() + size_t(among_all[row]) * 2 * pairs);
    });
  });
}

void Program::store(Register keys, Register values, CacheLayer where) {
  CacheShape cache = cache_of(where);
  expect(keys, cache.heads * cache.head_size, false), expect_alike(values, keys);
  auto store = cache.is_q8() ? kernels_.store_q8 : kernels_.store;
  steps_.push_back([=, this](const Batch& batch) {
    require(batch.has_pages, "a span has no pages to store in");
    cpu_->share(cache.heads, 16 * floats_in(rows(keys)), [&](int first, int last) {
      for (int head = first; head < last; ++head)
        for (const RowSet::Stretch& span : batch.all.stretches)
          store(cache, where.layer, head, rows(keys), rows(values), span.pages[where.group],
                batch.all.own.data(), span.first, span.last);
    });
  });
}

void Program::attend(Register out, Register queries, CacheLayer where, Sees sees, float scale,
                     Vector bias, int window, Vector sinks) {
  CacheShape cache = cache_of(where);
  require(window >= 0, "a window cannot be negative");
  require(width(queries) % (cache.heads * cache.head_size) == 0, "queries must be whole heads");
  expect_alike(out, queries);
  int heads = width(queries) / cache.head_size, per_head = int(bias.size()) / heads;
  require(bias.empty() || (bias.size() % heads == 0 && per_head % 2), "a bias has the wrong shape");
  pad(sinks, heads, true);
  steps_.push_back([=, this](const Batch& batch) {
    Attention attention{cache,        where.layer, heads,          scale, or_null(bias),
                        per_head / 2, window,      or_null(sinks), 0};
    run_attention(*cpu_, scratch_, batch, rows_of(queries, batch), attention, where.group, sees,
                  rows(queries), rows(out));
  });
}

void Program::mix_experts(Register out, Register in, Register logits,
                          std::shared_ptr<Experts> experts) {
  expect(in, experts->width(), registers_.at(out).scored), expect_alike(out, in);
  expect(logits, experts->count(), registers_[out].scored);
  steps_.push_back([=, this](const Batch&) {
    experts->run(*cpu_, scratch_, rows(in), rows(logits), rows(out));
  });
}

void Program::recur(Register out, Register channels, Register decays, Register step_sizes,
                    int layer, std::vector<Vector> convolution, Vector log_rates,
                    Vector rate_biases, bool tiled) {
  require(shapes_.recurrent && layer >= 0 && layer < shapes_.recurrent->layers,
          "the cache has no such layer");
  RecurrentShape shape = *shapes_.recurrent;
  expect(channels, shape.channels(), false),
      expect(out, shape.value_heads * shape.value_size, false);
  expect(decays, shape.value_heads, false), expect_alike(step_sizes, decays);
  pad(log_rates, shape.value_heads, false), pad(rate_biases, shape.value_heads, false);
  require(int(convolution.size()) == shape.taps, "a convolution has the wrong length");
  Vector taps;
  for (Vector& tap : convolution) {
    pad(tap, shape.channels(), false);
    taps.insert(taps.end(), tap.begin(), tap.end());
  }
  steps_.push_back([=, this](const Batch& batch) {
    run_delta_net(*cpu_, scratch_, batch.recurrences,
                  {shape, taps.data(), log_rates.data(), rate_biases.data(), tiled}, layer,
                  rows(channels), rows(decays), rows(step_sizes), rows(out));
  });
}

void Program::select(Register out, Register in) {
  expect(in, width(out), false), expect(out, width(in), true);
  steps_.push_back([=, this](const Batch& batch) {
    for (int block = 0; block < blocks_in(width(in)); ++block)
      for (int row = 0; row < rows(out).count; ++row)
        std::memcpy(rows(out).block(block, row), rows(in).block(block, batch.scored.rows[row]),
                    kBlock * sizeof(float));
  });
}

void Program::prepare(const Batch& batch) {
  size_t floats = 0, widest = 0;
  for (Slot& slot : registers_) {
    slot.rows = {nullptr, int((slot.scored ? batch.scored : batch.all).rows.size()), slot.width};
    floats += floats_in(slot.rows);
    widest = std::max(widest, floats_in(slot.rows));
  }
  float* next =
      workspace_.floats(floats + widest / kBlock * sizeof(QuantizedBlock) / sizeof(float));
  for (Slot& slot : registers_) slot.rows.data = next, next += floats_in(slot.rows);
  quantized_ = reinterpret_cast<QuantizedBlock*>(next);

  for (auto& [frequencies, turns] : rotaries_) {
    size_t pairs = frequencies.size();
    turns.resize(batch.all.own.size() * 2 * pairs);
    for (size_t row = 0; row < batch.all.own.size(); ++row)
      for (size_t i = 0; i < pairs; ++i)  // the angle is rounded to f32, as it was in training
        cosine_and_sine(float(batch.all.own[row].position) * frequencies[i],
                        turns[2 * row * pairs + i], turns[(2 * row + 1) * pairs + i]);
  }
}

void Program::run(const Batch& batch, const std::vector<Outside<const float>>& inputs,
                  const std::vector<Outside<float>>& results) {
  std::lock_guard lock(running_);
  StandardFloatMode mode;
  prepare(batch);
  auto each_block = [&](Register index, auto copy) {
    Rows own = rows(index);
    cpu_->share(blocks_in(own.width), floats_in(own), [&](int first, int last) {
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
