// Compiled once per instruction set. It uses no standard templates, because the linker could give
// their wide instructions to code that runs on a narrower CPU.
#include "../kernel_set.h"

#include "attention.h"
#include "attention_q8.h"
#include "delta_net.h"
#include "limits.h"
#include "quantize.h"
#include "rows.h"

namespace leadout {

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
    rotate<>,
    store_keys,
    attend,
    store_q8,
    attend_q8,
    prepare_delta,
    recur,
    maximum,
    exponentiate,
    read_memory,
    multiply_in_registers,
};
}  // namespace LEADOUT_ISA

}  // namespace leadout
