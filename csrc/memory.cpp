#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>

namespace leadout {

#if defined(__SANITIZE_ADDRESS__)
// The sanitizer sees the edges of heap blocks only.
constexpr size_t kArenaBytes = 0;

Buffer::Buffer(size_t bytes) : mapped_(bytes), size_(bytes) {
  mapping_ = data_ = new (std::align_val_t{64}) uint8_t[bytes]();
}

Buffer::~Buffer() { operator delete[](mapping_, std::align_val_t{64}); }
#else
constexpr size_t kArenaBytes = size_t{256} << 20;
constexpr size_t kHugePage = size_t{2} << 20;

Buffer::Buffer(size_t bytes) : size_(bytes) {
  bool huge = bytes >= kHugePage;
  mapped_ = std::max<size_t>(bytes, 1) + (huge ? kHugePage : 0);
  void* mapping = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  data_ = mapping_ = static_cast<uint8_t*>(mapping);
  if (!huge) return;
  data_ += -reinterpret_cast<uintptr_t>(mapping) % kHugePage;
#if defined(MADV_HUGEPAGE)
  madvise(data_, bytes, MADV_HUGEPAGE);
#endif
}

Buffer::~Buffer() { munmap(mapping_, mapped_); }
#endif

std::shared_ptr<uint8_t> Arena::allocate(size_t bytes) {
  bytes = (bytes + 63) / 64 * 64;
  if (!current_ || used_ + bytes > current_->size()) {
    current_ = std::make_shared<Buffer>(packs_ ? std::max(bytes, kArenaBytes) : bytes);
    used_ = 0;
  }
  used_ += bytes;
  return {current_, current_->data() + used_ - bytes};
}

}  // namespace leadout
