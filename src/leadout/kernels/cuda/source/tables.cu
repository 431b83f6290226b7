// Brings integer weights from the CPU's layout to the GPU's, and reads rows of a matrix.
#include "ending.h"
#include "float_weights.h"
#include "integer_weights.h"
// This header is written for GCC.
#define __builtin_memcpy(...) memcpy(__VA_ARGS__)
#pragma nv_diag_suppress unrecognized_pragma
#include "shared/planes.h"

namespace leadout {

// A warp writes one half of a run. Blocks past the end of the row become zeros.
template <Format kFormat>
DEVICE void repack(const RepackArguments& a) {
  using W = IntegerWeights<kFormat>;
  constexpr Layout kLayout = layout_of(kFormat);
  wait_for_previous_kernel();
  size_t index = size_t(blockIdx.x) * warps() + warp(), runs = runs_in(a.blocks);
  if (index >= 2 * runs * a.panels) return;
  int g = lane() / 4, t = lane() % 4, output = int(index % 2) * 16 + g, run = int(index / 2 % runs);
  size_t panel_bytes = kLayout.block_offset(a.blocks - 1) + kLayout.block_bytes();
  const uint8_t* header = a.packed + index / 2 / runs * panel_bytes + size_t(run) * W::kRunBytes;
  uint8_t* to = a.to + index * W::kHalfBytes;
  auto block_at = [&](int block) {
    bool exists = run * kRun + block < a.blocks;
    return exists ? header + kLayout.header_bytes() + block * kLayout.block_bytes() : nullptr;
  };

  uint32_t words[4 * W::kBits] = {};
#pragma unroll
  for (int i = 0; i < 4 * kRun; ++i) {
    const uint8_t* planes = block_at(i / 4);
    if (!planes) continue;
    uint32_t codes =
        read_group<W::kBits, uint32_t>(planes + 4 * (output + i % 2 * 8), i % 4 / 2 * 4 + t);
    if constexpr (W::kTable != Table::None) {
      uint32_t pairs = (codes | codes >> 4) & 0x00ff00ffu;
      words[i / 2] |= ((pairs | pairs >> 8) & 0xffffu) << i % 2 * 16;
    } else {
      codes ^= W::kZero * 0x01010101u;
      W::for_fields(i, [&](int at, int shift, int low, uint32_t mask) {
        words[at] |= (codes >> low & mask) << shift;
      });
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * W::kBits; i += 4)
    *reinterpret_cast<uint4*>(to + W::code_word(lane(), i)) = {words[i], words[i + 1], words[i + 2],
                                                               words[i + 3]};

  // The CPU has [which][output] elements of one byte or two. A g gets [which][o] of them.
  auto element_byte = [&](const uint8_t* elements, int size, int at) {
    return elements[size * (at / size / 2 * kBlock + output + at / size % 2 * 8) + at % size];
  };
  constexpr int kSize = W::kTwoLevel || W::kTable == Table::Fp4 ? 1 : 2;
  constexpr int kFlip = W::kTwoLevel && !W::kHasMinimum ? 128 : 0, kPerBlock = 2 * W::kScaleBytes;
  for (int at = t; at < kRun * kPerBlock; at += 4) {
    const uint8_t* block = block_at(at / kPerBlock);
    to[W::scale_word(g, at / 4) + t] =
        block ? uint8_t(element_byte(block + kLayout.code_bytes(), kSize, at % kPerBlock) ^ kFlip)
              : 0;
  }
  for (int at = t; at < W::kFactorBytes; at += 4)
    to[W::kFactors + g * W::kFactorBytes + at] = element_byte(header, 2, at);
}

template <Format kFormat>
DEVICE float weight_at(const uint8_t* matrix, int blocks, int output, int block, int input) {
  size_t panel = output / kBlock;
  if constexpr (layout_of(kFormat).integer()) {
    using W = IntegerWeights<kFormat>;
    const uint8_t* half = matrix + (panel * runs_in(blocks) + block / kRun) * W::kRunBytes +
                          output % kBlock / 16 * W::kHalfBytes;
    int g = output % 8, o = output % 16 / 8, owner = 4 * g + input % 16 / 4;
    uint32_t codes = W::codes(block % kRun * 4 + input / 16 * 2 + o, [&](int at) {
      return load<uint32_t>(half + W::code_word(owner, at));
    });
    Scale scale = W::template scale<true>(
        block % kRun, input * W::kParts / kBlock, o, W::factors(half, g, o),
        [&](int at) { return load<uint32_t>(half + W::scale_word(g, at)); });
    float weight = scale.step * float(int8_t(codes >> input % 4 * 8) >> W::kShift);
    return W::kParts == 2 && !W::kHasMinimum ? weight : weight + scale.minimum;
  } else {
    using W = FloatWeights<kFormat>;
    const uint8_t* line =
        matrix + (panel * blocks + block) * W::kBlockBytes + input * (W::kBlockBytes / kBlock);
    int column = output % kBlock;
    if (kFormat == Format::F32) return load<float>(line + 4 * column);
    int place = kFormat == Format::BF16 ? column % 16 * 2 + column / 16 : column;
    return W::widen(load<uint16_t>(line + 2 * place), 0);
  }
}

// A warp reads one block of one row.
template <Format kFormat>
DEVICE void embed(const EmbedArguments& a) {
  wait_for_previous_kernel();
  size_t index = size_t(blockIdx.x) * warps() + warp();
  int row = int(index / a.ending.blocks), block = int(index % a.ending.blocks);
  if (row >= a.rows.count) return;
  const RowEntry& entry = entry_of(a.rows, row);
  int output = a.by_position ? entry.position : entry.token;
  finish(a.ending, row, block, lane(),
         weight_at<kFormat>(a.table, a.ending.blocks, output, block, lane()));
}

}  // namespace leadout
