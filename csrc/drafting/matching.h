// Finds where a text's last tokens occurred before, for drafting by lookup.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace leadout::drafting {

struct Match {
  size_t end = 0, length = 0;  // of the occurrence; a length of 0 means that there is none
};

// The longest suffix of `text` that occurs in `within`. Of several occurrences it takes the first
// that ends at `from` or later, or else the last.
inline Match longest_match(std::span<const int32_t> text, std::span<const int32_t> within,
                           size_t from) {
  constexpr size_t kStride = 32;
  Match best;
  for (size_t end = within.size(); end > 0 && !text.empty();) {
    size_t start = end - std::min(end, kStride);
    int hits = 0;  // counted in a loop that vectorizes, because most strides have none
    for (size_t i = start; i < end; ++i) hits += within[i] == text.back();
    for (; hits && end > start; --end) {
      size_t length = 0, most = std::min(text.size(), end);
      while (length < most && within[end - 1 - length] == text[text.size() - 1 - length]) ++length;
      if (length > best.length || (length && length == best.length && end >= from))
        best = {end, length};
      if (best.length == text.size() && end <= from) return best;
    }
    end = start;
  }
  return best;
}

}  // namespace leadout::drafting
