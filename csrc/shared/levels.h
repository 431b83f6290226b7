// What a four-bit index stands for, in the formats whose levels are not evenly spaced.
#pragma once

#include "layout.h"

namespace leadout {

// ggml's levels for IQ4_NL and IQ4_XS, and twice the values of the OCP's E2M1 floats for MXFP4.
LEADOUT_INLINE constexpr int level_of(Table table, int index) {
  constexpr int kNonLinear[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                1,    13,   25,  38,  53,  69,  89,  113};
  constexpr int kFp4[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  return table == Table::Fp4 ? kFp4[index] : kNonLinear[index];
}

}  // namespace leadout
