#include "top_k.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace forerun {

std::vector<int> top_k(std::span<const float> values, size_t k) {
    k = std::min(k, values.size());
    if (k == 0) return {};
    struct Candidate {
        float value;
        int index;
    };
    const auto better = [](Candidate a, Candidate b) {
        return a.value != b.value ? a.value > b.value : a.index < b.index;
    };
    std::vector<Candidate> kept;
    float threshold = std::numeric_limits<float>::quiet_NaN();  // lets everything in, until k are kept
    const auto prune = [&] {
        std::nth_element(kept.begin(), kept.begin() + (k - 1), kept.end(), better);
        kept.resize(k);
        threshold = kept.back().value;
    };

    constexpr size_t kRun = 32;  // most runs hold no candidate, which one vectorised comparison shows
    for (size_t begin = 0; begin < values.size(); begin += kRun) {
        const size_t end = std::min(begin + kRun, values.size());
        if (end - begin == kRun) {
            int beaten = 0;
            for (size_t i = 0; i < kRun; ++i) beaten += values[begin + i] <= threshold;
            if (beaten == kRun) continue;
        }
        for (size_t i = begin; i < end; ++i) {
            if (values[i] <= threshold) continue;
            kept.push_back(
                {std::isnan(values[i]) ? std::numeric_limits<float>::infinity() : values[i], static_cast<int>(i)});
        }
        if (kept.size() >= 2 * k) prune();
    }
    prune();
    std::ranges::sort(kept, better);
    std::vector<int> indices(k);
    std::ranges::transform(kept, indices.begin(), &Candidate::index);
    return indices;
}

}  // namespace forerun
