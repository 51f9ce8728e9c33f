// Encoders from floats to GGUF's quantised types.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace forerun::quantize {

enum class Source { kF32 = 0, kF16 = 1, kBF16 = 30 };  // GGUF's numbers

struct Job {
    Source source;
    const uint8_t* values;
    size_t blocks;
    const float* importance;  // of each column, or null
    size_t blocks_in_row;     // read only with `importance`
    uint8_t* out;
};

struct Encoder {
    int type, block, bytes;
    // Returns the largest magnitude among the values, or NaN. If the type cannot hold that, the bytes mean nothing.
    float (*run)(const Job& job);
};

// One encoder for each type, compiled for one vector width.
struct EncoderSet {
    const Encoder* encoders;
    size_t count;
};

// The sets that this CPU can run, slowest first. All give the same bytes.
std::vector<EncoderSet> usable_encoder_sets();

// Checks the types and every size, and throws std::invalid_argument. `importance` is empty, or as long as a row.
float encode(EncoderSet set, int source, std::span<const uint8_t> values, int type, std::span<const float> importance,
             std::span<uint8_t> out);

}  // namespace forerun::quantize
