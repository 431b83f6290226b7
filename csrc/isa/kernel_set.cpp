// Compiled once per instruction set. It uses no standard templates, because the linker could give
// their wide instructions to code that runs on a narrower CPU.
#include "../kernel_set.h"

#include "attention.h"
#include "delta_net.h"
#include "quantize.h"
#include "rows.h"

namespace leadout {
namespace {

// No streams means the way that the matrix products read.
uint32_t read_memory(const uint8_t* data, size_t bytes, int streams, int ahead) {
  Words seen{};
  if (streams == 0) {
    constexpr int kSweep = Stream::kSweep;
    Stream stream = Stream::ahead_of(data);
    for (size_t offset = 0; offset + kSweep <= bytes; offset += kSweep) {
      stream.fetch<kSweep>();
      for (int line = 0; line < kSweep; line += 64) seen ^= load<Words>(data + offset + line);
    }
    return seen[0];
  }
  size_t length = bytes / streams / 64 * 64;
  for (size_t offset = 0; offset < length; offset += 64) {
    for (int stream = 0; stream < streams; ++stream) {
      const uint8_t* line = data + stream * length + offset;
      if (ahead) __builtin_prefetch(line + ahead);
      seen ^= load<Words>(line);
    }
  }
  return seen[0];
}

}  // namespace

#define LEADOUT_QUOTE(name) #name
#define LEADOUT_NAME(name) LEADOUT_QUOTE(name)

namespace LEADOUT_ISA {
// In matmul.cpp, which takes the longest to compile.
void multiply(const Weights&, const float*, Rows, const QuantizedBlock*, Rows, int, int);
void read_row(const Weights&, int, Rows, int);

extern const KernelSet kernels{
    LEADOUT_NAME(LEADOUT_ISA),
    multiply,
    quantize_rows,
    read_row,
    quantize_weights,
    widen_halves,
    normalize,
    normalize_heads,
    activate,
    activate_clamped,
    add_scaled_row,
    add,
    scale,
    rotate,
    store_keys,
    attend,
    prepare_delta,
    recur,
    maximum,
    exponentiate,
    read_memory,
};
}  // namespace LEADOUT_ISA

}  // namespace leadout
