#include "encoders.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#if defined(FORERUN_WIDE_ENCODERS)
#include "../x86.h"
#endif

namespace forerun::quantize {

extern const EncoderSet encoders_4, encoders_8, encoders_16;

std::vector<EncoderSet> usable_encoder_sets() {
    std::vector<EncoderSet> sets{encoders_4};
#if defined(FORERUN_WIDE_ENCODERS)
    const X86Features cpu = x86_features();
    if (cpu.avx2) sets.push_back(encoders_8);
    if (cpu.avx512) sets.push_back(encoders_16);
#endif
    return sets;
}

float encode(EncoderSet set, int source, std::span<const uint8_t> values, int type, std::span<const float> importance,
             std::span<uint8_t> out) {
    const std::span encoders(set.encoders, set.count);
    const auto encoder = std::ranges::find(encoders, type, &Encoder::type);
    if (encoder == encoders.end()) throw std::invalid_argument("there is no encoder for type " + std::to_string(type));
    const Source from{source};
    if (from != Source::kF32 && from != Source::kF16 && from != Source::kBF16)
        throw std::invalid_argument("the values must be F32, F16 or BF16");

    const size_t block_bytes = encoder->block * (from == Source::kF32 ? 4 : 2);
    const size_t blocks = values.size() / block_bytes, blocks_in_row = importance.size() / encoder->block;
    if (values.size() % block_bytes || importance.size() % encoder->block)
        throw std::invalid_argument("the values and their importance must fill whole blocks");
    if (blocks_in_row && blocks % blocks_in_row) throw std::invalid_argument("the values must fill whole rows");
    if (out.size() != blocks * encoder->bytes) throw std::invalid_argument("the output has the wrong size");
    return encoder->run(
        {from, values.data(), blocks, blocks_in_row ? importance.data() : nullptr, blocks_in_row, out.data()});
}

}  // namespace forerun::quantize
