#include "matrix.h"

#include <atomic>
#include <cstring>
#include <stdexcept>

#include "float_mode.h"
#include "gguf_blocks.h"
#include "shared/planes.h"

namespace leadout {
namespace {

// The stored rows of one panel.
struct Source {
  Format format;
  const uint8_t* rows;
  size_t row_bytes;
  int outputs, inputs;
};

// One block as [input][output], zero past the edges. Returns false for NaN or infinity.
template <class Element>
bool transpose(const Source& source, int block, bool paired, Element* to) {
  Element tile[kBlock][kBlock] = {};
  int inputs = least(kBlock, source.inputs - block * kBlock);
  for (int output = 0; output < source.outputs; ++output) {
    const uint8_t* from = source.rows + output * source.row_bytes + block * sizeof tile[0];
    Element* line = tile[paired ? output % 16 * 2 + output / 16 : output];
    __builtin_prefetch(from + 256);
    inputs == kBlock ? std::memcpy(line, from, sizeof tile[0])
                     : std::memcpy(line, from, inputs * sizeof(Element));
  }
  auto exponent = Element(source.format == Format::F32    ? 0x7f800000
                          : source.format == Format::BF16 ? 0x7f80
                                                          : 0x7c00);
  Element bad = 0;
  for (auto& line : tile)
    for (Element value : line) bad |= (value & exponent) == exponent;
  // Interleaving the two halves five times transposes 32 by 32, in loops that compilers vectorize.
  constexpr int kHalf = kBlock * kBlock / 2;
  Element first[2 * kHalf], second[2 * kHalf];
  auto interleave = [](const Element* __restrict in, Element* __restrict out) {
    for (int i = 0; i < kHalf; ++i) out[2 * i] = in[i], out[2 * i + 1] = in[kHalf + i];
  };
  std::memcpy(first, tile, sizeof tile);
  for (int round = 0; round < 2; ++round) interleave(first, second), interleave(second, first);
  interleave(first, to);
  return !bad;
}

bool copy_floats(const Source& source, int block, uint8_t* to) {
  if (source.format == Format::F32)
    return transpose(source, block, false, reinterpret_cast<uint32_t*>(to));
  return transpose(source, block, source.format == Format::BF16, reinterpret_cast<uint16_t*>(to));
}

using Codes = uint32_t[kGroups][kBlock];

bool quantize(const KernelSet& kernels, const Source& source, int block, Layout layout,
              bool requantizing, uint8_t* to) {
  uint32_t bits[kBlock * kBlock];
  float values[kBlock * kBlock];
  uint16_t narrow[kBlock * kBlock];
  bool finite = source.format == Format::F32 ? transpose(source, block, false, bits)
                                             : transpose(source, block, false, narrow);
  if (!finite) return false;
  if (source.format == Format::F16) {
    kernels.widen_halves(narrow, values, kBlock * kBlock);
  } else {
    if (source.format == Format::BF16)
      for (int i = 0; i < kBlock * kBlock; ++i) bits[i] = uint32_t(narrow[i]) << 16;
    std::memcpy(values, bits, sizeof values);
  }
  uint8_t by_input[kBlock][kBlock];
  Codes codes;
  // Weights that were quantized before lie on a grid of their own, which a wider search finds.
  kernels.quantize_weights(values, layout.zero, requantizing ? layout.zero / 2 : 2, by_input[0],
                           reinterpret_cast<uint16_t*>(to + layout.code_bytes()));
  auto* bytes = reinterpret_cast<uint8_t (*)[kPlaneBytes]>(codes);
  for (int group = 0; group < kGroups; ++group)
    for (int output = 0; output < kBlock; ++output)
      for (int i = 0; i < 4; ++i) bytes[group][4 * output + i] = by_input[4 * group + i][output];
  layout.bits == 8   ? write_planes<8>(codes, to)
  : layout.bits == 6 ? write_planes<6>(codes, to)
  : layout.bits == 5 ? write_planes<5>(codes, to)
                     : write_planes<4>(codes, to);
  return true;
}

// Compiled for each format, so that loading does not branch on it for every block.
template <Format kFormat>
[[gnu::flatten]] bool copy_integers(const Source& source, int block, uint8_t* panel) {
  constexpr Layout layout = layout_of(kFormat);
  uint8_t* to = panel + layout.block_offset(block);
  uint8_t* scales = to + layout.code_bytes();
  uint8_t* factors = layout.two_level ? panel + block / kRun * layout.run_bytes() : scales;
  int factor_count = layout.table == Table::Fp4 ? 0 : 1 + layout.has_minimum;
  int multiples = layout.two_level || !factor_count ? layout.scale_bytes() : 0;
  Codes codes = {};
  for (int output = 0; output < source.outputs; ++output) {
    StoredBlock stored = read_stored_block(kFormat, source.rows + output * source.row_bytes, block);
    if (!stored.is_finite()) return false;
    for (int group = 0; group < kGroups; ++group)
      std::memcpy(&codes[group][output], stored.codes + 4 * group, 4);
    for (int which = 0; which < factor_count; ++which)
      std::memcpy(factors + 2 * (kBlock * which + output), stored.factors + which, 2);
    for (int which = 0; which < multiples; ++which)
      scales[kBlock * which + output] = stored.multiples[which];
  }
  write_planes<layout.bits>(codes, to);
  return true;
}

bool copy_integers(const Source& source, int block, uint8_t* panel) {
  bool finite = true;
  with_format(source.format, [&]<Format kFormat>() {
    if constexpr (layout_of(kFormat).integer())
      finite = copy_integers<kFormat>(source, block, panel);
  });
  return finite;
}

}  // namespace

Matrix::Matrix(Arena& arena, Format format, int outputs, int inputs) {
  if (outputs < 1 || inputs < 1 || outputs > 1 << 24 || inputs > 1 << 24)
    throw std::invalid_argument("a matrix's sides must be between 1 and 2^24");
  Layout layout = layout_of(format);
  size_t panel_bytes = layout.block_offset(blocks_in(inputs) - 1) + layout.block_bytes();
  memory_ = arena.allocate(panel_bytes * blocks_in(outputs));
  weights_ = {format, outputs, inputs, panel_bytes, memory_.get()};
}

bool Matrix::pack(Cpu& cpu, Format stored, const uint8_t* rows, size_t row_bytes, size_t first,
                  size_t count, bool requantizing) {
  size_t outputs = weights_.outputs;
  if (first % kBlock || first > outputs || count > outputs - first ||
      (count % kBlock && first + count != outputs))
    throw std::invalid_argument("the number of rows does not match the matrix");
  Layout layout = layout_of(weights_.format);
  bool quantizing = !layout_of(stored).integer() && layout.symmetric();
  if (stored == Format::Q6_0 || (stored != weights_.format && !quantizing))
    throw std::invalid_argument("no conversion between these formats");
  if (!row_bytes || row_bytes != stored_row_bytes(stored, weights_.inputs))
    throw std::invalid_argument("the rows' length does not match the matrix");
  StandardFloatMode mode;
  std::atomic<bool> finite{true};
  cpu.pool.run(blocks_in(int(count)), [&](int index, int) {
    Source source{stored, rows + size_t(index) * kBlock * row_bytes, row_bytes,
                  least(kBlock, int(count) - index * kBlock), weights_.inputs};
    uint8_t* panel = weights_.data + (first / kBlock + index) * weights_.panel_bytes;
    for (int block = 0; block < blocks_in(weights_.inputs); ++block) {
      uint8_t* to = panel + layout.block_offset(block);
      if (!(quantizing         ? quantize(cpu.kernels, source, block, layout, requantizing, to)
            : layout.integer() ? copy_integers(source, block, panel)
                               : copy_floats(source, block, to)))
        finite = false;
    }
  });
  return finite;
}

}  // namespace leadout
