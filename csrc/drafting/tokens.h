// Token ids that a step can extend and compare without reading the whole context.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <unordered_set>
#include <vector>

namespace leadout::drafting {

using Ids = std::vector<int32_t>;
using IdSpan = std::span<const int32_t>;

// An immutable text: committed tokens, and perhaps a few drafts after them. A text shares its array
// with the text that it was made from, so extending it, cutting it and comparing the two take the
// same time whatever their length.
class Tokens {
 public:
  explicit Tokens(Ids ids = {}) : store_(std::make_shared<Store>()), committed_(int(ids.size())) {
    store_->ids = std::move(ids);
  }

  int size() const { return committed_ + int(drafts_.size()); }

  int32_t operator[](int at) const {
    return at < committed_ ? store_->ids[at] : drafts_[at - committed_];
  }

  Ids slice(int start, int stop) const {
    Ids ids;
    ids.reserve(std::max(stop - start, 0));
    if (int end = std::min(stop, committed_); start < end)
      ids.assign(store_->ids.begin() + start, store_->ids.begin() + end);
    for (int at = std::max(start, committed_); at < stop; ++at) ids.push_back((*this)[at]);
    return ids;
  }

  // This text, with its drafts and then `ids` committed.
  Tokens extended(IdSpan ids) const {
    bool at_end = int(store_->ids.size()) == committed_;
    auto store = at_end ? store_ : Tokens(slice(0, committed_)).store_;
    store->ids.insert(store->ids.end(), drafts_.begin(), drafts_.end());
    store->ids.insert(store->ids.end(), ids.begin(), ids.end());
    return {store, int(store->ids.size()), {}};
  }

  Tokens with_drafts(IdSpan path) const {
    Tokens text = *this;
    text.drafts_.insert(text.drafts_.end(), path.begin(), path.end());
    return text;
  }

  Tokens prefix(int length) const {
    length = std::clamp(length, 0, size());
    Ids drafts(drafts_.begin(), drafts_.begin() + std::max(length - committed_, 0));
    return {store_, std::min(length, committed_), std::move(drafts)};
  }

  // The length of the longest common prefix.
  int shared_length(const Tokens& other) const {
    int shared = std::min(committed_, other.committed_);
    if (store_ != other.store_) {
      auto own = store_->ids.begin();
      shared = int(std::mismatch(own, own + shared, other.store_->ids.begin()).first - own);
    }
    int end = std::min(size(), other.size());
    while (shared < end && (*this)[shared] == other[shared]) ++shared;
    return shared;
  }

  bool equals(const Tokens& other) const {
    return size() == other.size() && shared_length(other) == size();
  }

  // Each token of the text, once.
  Ids distinct() const {
    Store& store = *store_;
    if (store.counted > committed_) return Tokens(slice(0, size())).distinct();
    for (; store.counted < committed_; ++store.counted)
      if (store.seen.insert(store.ids[store.counted]).second)
        store.distinct.push_back(store.ids[store.counted]);
    Ids ids = store.distinct;
    for (auto draft = drafts_.begin(); draft != drafts_.end(); ++draft)
      if (!store.seen.contains(*draft) && std::find(drafts_.begin(), draft, *draft) == draft)
        ids.push_back(*draft);
    return ids;
  }

 private:
  struct Store {
    Ids ids;  // only ever appended to
    int counted = 0;
    std::unordered_set<int32_t> seen;  // among the first `counted` ids
    Ids distinct;                      // the same, as an array
  };

  Tokens(std::shared_ptr<Store> store, int committed, Ids drafts)
      : store_(std::move(store)), committed_(committed), drafts_(std::move(drafts)) {}

  std::shared_ptr<Store> store_;
  int committed_;
  Ids drafts_;
};

}  // namespace leadout::drafting
