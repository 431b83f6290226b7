#include "dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace leadout {

namespace avx512 {
extern const KernelSet kernels;
}
namespace avx512bw {
extern const KernelSet kernels;
}
namespace avxvnni {
extern const KernelSet kernels;
}
namespace avx2 {
extern const KernelSet kernels;
}
namespace i8mm {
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
      __builtin_cpu_supports("avx512vl")) {
#if defined(LEADOUT_WITH_AVX512)
    if (__builtin_cpu_supports("avx512vnni")) sets.push_back(&avx512::kernels);
#endif
#if defined(LEADOUT_WITH_AVX512BW)
    sets.push_back(&avx512bw::kernels);
#endif
  }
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
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
#if defined(LEADOUT_WITH_I8MM)
    constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack
    if (getauxval(AT_HWCAP2) & kI8mm) sets.push_back(&i8mm::kernels);
#endif
    sets.push_back(&neon::kernels);
  }
#elif defined(__aarch64__) && defined(__APPLE__)
#if defined(LEADOUT_WITH_I8MM)
  int has_i8mm = 0;
  size_t size = sizeof has_i8mm;
  sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0);
  if (has_i8mm) sets.push_back(&i8mm::kernels);
#endif
  sets.push_back(&neon::kernels);
#endif
  sets.push_back(&portable::kernels);
  return sets;
}

}  // namespace leadout
