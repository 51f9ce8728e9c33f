// The best few of a row of logits, without sorting the rest.
#pragma once

#include <span>
#include <vector>

namespace forerun {

// The indices of the k largest values, largest first. Equal values go by index, and NaN counts as infinity.
std::vector<int> top_k(std::span<const float> values, size_t k);

}  // namespace forerun
