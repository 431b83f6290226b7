// Pages of one size, by number. A sequence's cache is lists of these numbers.
#pragma once

#include <memory>
#include <vector>

#include "checks.h"
#include "memory.h"

namespace leadout {

// Says where each page lies. The memory is the host's, or a GPU's that the host never touches.
class PageDirectory {
 public:
  explicit PageDirectory(size_t page_bytes) : page_bytes_(page_bytes) {}

  int add(std::shared_ptr<Buffer> buffer) {
    require(buffer->size() == page_bytes_, "a cache page has the wrong size");
    int number = add_address(reinterpret_cast<uintptr_t>(buffer->data()));
    entries_[number].buffer = std::move(buffer);
    return number;
  }

  int add_address(uintptr_t address) {
    if (unused_.empty()) unused_.push_back(int(entries_.size())), entries_.emplace_back();
    int number = unused_.back();
    unused_.pop_back();
    entries_[number].address = reinterpret_cast<uint8_t*>(address);
    return number;
  }

  void remove(int number) {
    address(number, page_bytes_);
    entries_[number] = {}, unused_.push_back(number);
  }

  // Throws unless the page exists and has `bytes`.
  uint8_t* address(int number, size_t bytes) const {
    require(bytes == page_bytes_, "a cache page has the wrong size");
    require(size_t(number) < entries_.size() && entries_[number].address,
            "the pool has no such page");
    return entries_[number].address;
  }

  size_t page_bytes() const { return page_bytes_; }
  std::shared_ptr<Buffer> buffer(int number) const { return entries_.at(number).buffer; }

 private:
  struct Entry {
    uint8_t* address = nullptr;
    std::shared_ptr<Buffer> buffer;
  };

  size_t page_bytes_;
  std::vector<Entry> entries_;
  std::vector<int> unused_;
};

// A page table: the pool's numbers for consecutive pages of a sequence, from its page `first` on.
struct Pages {
  std::shared_ptr<PageDirectory> pool;
  int first = 0;
  std::vector<int> numbers = {};
};

}  // namespace leadout
