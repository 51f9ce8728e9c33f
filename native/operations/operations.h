// The operations that a program is made of. Each maker checks its operands' sizes, and returns what runs it.
// No operation may write to a buffer that it reads.
#pragma once

#include <functional>
#include <optional>

#include "matrix.h"
#include "step.h"

namespace forerun {

using Operation = std::function<void(Step&)>;
using Floats = std::vector<float>;

struct Norm {
    Floats weight;
    float epsilon;
};

struct Projection {
    const Matrix* matrix;
    Buffer* out;
    Floats bias;  // or empty
    const Buffer* residual = nullptr;
    const Matrix* gate = nullptr;  // makes the result silu(gate x) * (matrix x)
};

// Several products of one input, which is first normalised if there is a norm.
Operation matmul(const Buffer& x, std::optional<Norm> norm, std::vector<Projection> projections);

struct AttentionShape {
    int head_size;
    float scale;
    const CacheKernels* keys;
    const CacheKernels* values;
};

// The layer's cells start at `page_bytes` in each page, and `page_bytes` grows by their size.
Operation attention(const Buffer& query, const Buffer& key, const Buffer& value, AttentionShape shape, Buffer& out,
                    size_t& page_bytes);

struct Rotation {
    Floats frequencies;
    float scale;
    bool interleaved;

    int turns_size() const { return 4 * static_cast<int>(frequencies.size()); }
    // Writes the cosines and sines that the `rope` kernel takes.
    void turns(int position, float* out) const;
};

// Where one layer's keys and values lie in each page.
struct Layer {
    AttentionShape shape;
    int heads;
    size_t offset;
};

// Moves a cell for each of `deltas` from index `source` on down to `target`, and turns its keys by that many positions.
void move_cells(Step& step, const Layer& layer, const Rotation& rotation, std::span<const int> pages, int source,
                int target, std::span<const int> deltas);

Operation embed(const Matrix& table, Buffer& out);
Operation rms_norm(const Buffer& x, Norm norm, Buffer& out);
// The cosines and sines of the step's positions, which every layer's `rope` shares.
Operation rope_turns(Rotation rotation, Buffer& out);
Operation rope(const Buffer& x, const Buffer& turns, int head_size, bool interleaved, Buffer& out);
Operation add(const Buffer& left, const Buffer& right, Buffer& out);
Operation swiglu(const Buffer& gate, const Buffer& up, Buffer& out);
// Moves the rows that want logits to the top of each buffer. Later operations run on those alone.
Operation select_outputs(std::vector<Buffer*> buffers);

}  // namespace forerun
