// A weight matrix, in panels of 16 output columns.
#pragma once

#include "step.h"

namespace forerun {

class Matrix {
  public:
    // With an arena, `source` is packed into it now. Without, `source` must outlive the matrix, and each use packs
    // the panels that it needs: the bits are the same, and the system can drop and re-read the file's pages.
    Matrix(Step& step, int type, int outputs, int inputs, std::span<const uint8_t> source, Arena* arena);

    const WeightKernels& kernels() const { return *kernels_; }
    int outputs() const { return outputs_; }
    int inputs() const { return inputs_; }
    int blocks() const { return inputs_ / kernels_->block; }
    int panel_count() const { return divide_up(outputs_, kPanel); }
    size_t panel_bytes() const { return kernels_->packed_bytes * blocks() * kPanel; }

    size_t scratch_bytes(int panels) const { return packed_ ? 0 : align_up(panels * panel_bytes()); }
    const uint8_t* panels(int first, int count, uint8_t* scratch) const;

  private:
    size_t row_bytes() const { return kernels_->block_bytes * blocks(); }  // in the source
    void pack(int panel, uint8_t* to) const;

    const WeightKernels* kernels_ = nullptr;
    int outputs_, inputs_;
    const uint8_t* source_;
    uint8_t* packed_ = nullptr;
};

}  // namespace forerun
