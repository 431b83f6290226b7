// A GPU chooses drafts while the host goes on planning. Until the host has read them, it knows each
// as a pending token: a number below -1, which counts down through the GPU's list of choices.
#pragma once

#include "tokens.h"

namespace leadout::drafting {

struct ChosenTokens {
  int32_t first;  // the pending token that stands for ids[0]
  IdSpan ids;     // -1 where the drafter had no token

  // Any token that is not one of these pending tokens stays as it is.
  int32_t operator()(int32_t token) const {
    int64_t index = int64_t{first} - token;
    return index >= 0 && index < int64_t(ids.size()) ? ids[index] : token;
  }
};

}  // namespace leadout::drafting
