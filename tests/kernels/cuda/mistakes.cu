// Kernels with one mistake each, which the emulator has to expose. Each doubles 64 floats.
#include "arguments.h"
#include "arithmetic.h"

namespace leadout {

enum Mistake {
  kNone,
  kNoBarrier,
  kNoWait,
  kUnwritten,
  kPastTheEnd,
  kPastShared,
  kMisaligned,
  kDiverged,
  kEarlyExit
};

DEVICE void doubled(const ElementwiseArguments& a) {
  int mistake = a.kind, thread = int(threadIdx.x);
  if (mistake != kEarlyExit) wait_for_previous_kernel();
  auto* shared = reinterpret_cast<float*>(shared_memory());
  if (thread < (mistake == kUnwritten ? 15 : 16)) copy_async(shared + 4 * thread, a.a + 4 * thread);
  commit_copies();
  if (mistake != kNoWait) wait_for_copies<0>();
  if (mistake != kNoBarrier) sync_block();
  if (mistake == kDiverged && lane() == 3) sync_warp();
  float value = shared[thread + (mistake == kPastShared)];
  if (mistake == kMisaligned) value += load<float4>(a.a + 1).x;
  a.ending.floats[thread + (mistake == kPastTheEnd)] = 2 * value;
}

}  // namespace leadout
