#include "dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace leadout {

namespace avx512 {
extern const KernelSet kernels;
}
namespace avxvnni {
extern const KernelSet kernels;
}
namespace avx2 {
extern const KernelSet kernels;
}
namespace neon {
extern const KernelSet kernels;
}
namespace portable {
extern const KernelSet kernels;
}

std::vector<const KernelSet*> runnable_kernel_sets() {
  std::vector<const KernelSet*> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))
    sets.push_back(&avx512::kernels);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {  // all such have F16C
#if defined(LEADOUT_WITH_AVXVNNI)
    // Older Clangs have the instructions, but __builtin_cpu_supports has no name for them.
    constexpr unsigned kAvxVnni = 1 << 4;
    unsigned features, unused;
    if (__get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && (features & kAvxVnni))
      sets.push_back(&avxvnni::kernels);
#endif
    sets.push_back(&avx2::kernels);
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back(&neon::kernels);
#elif defined(__aarch64__) && defined(__APPLE__)
  sets.push_back(&neon::kernels);
#endif
  sets.push_back(&portable::kernels);
  return sets;
}

}  // namespace leadout
