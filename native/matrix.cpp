#include "matrix.h"

#include <algorithm>

namespace forerun {

Matrix::Matrix(Step& step, int type, int outputs, int inputs, std::span<const uint8_t> source, Arena* arena)
    : outputs_(outputs), inputs_(inputs), source_(source.data()) {
    for (const WeightKernels& candidate : std::span(step.kernels.weights, step.kernels.weight_count)) {
        if (candidate.type == type) kernels_ = &candidate;
    }
    require(kernels_, "no kernel for this weight type");
    require(outputs > 0 && outputs <= kLargestSize && inputs > 0 && inputs <= kLargestSize, "matrix size out of range");
    require(inputs % kernels_->block == 0, "a matrix row is not a whole number of blocks");
    require(source.size() == row_bytes() * outputs, "a matrix's bytes do not match its shape");
    if (!arena) return;
    packed_ = arena->allocate(panel_count() * panel_bytes());
    step.team.run(panel_count(), [&](int panel, int) { pack(panel, packed_ + panel * panel_bytes()); });
}

const uint8_t* Matrix::panels(int first, int count, uint8_t* scratch) const {
    if (packed_) return packed_ + first * panel_bytes();
    for (int i = 0; i < count; ++i) pack(first + i, scratch + i * panel_bytes());
    return scratch;
}

void Matrix::pack(int panel, uint8_t* to) const {
    kernels_->pack(source_ + row_bytes() * kPanel * panel, std::min(kPanel, outputs_ - panel * kPanel), blocks(), to);
}

}  // namespace forerun
