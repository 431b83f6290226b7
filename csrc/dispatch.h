// Which instruction sets this CPU can run.
#pragma once

#include <vector>

#include "kernel_set.h"

namespace leadout {

// Fastest first.
std::vector<const KernelSet*> runnable_kernel_sets();

}  // namespace leadout
