// Every vector width encodes ordinary and absurd values to the same bytes. Prints their hash, to compare machines by.
#include "../quantize/encoders.h"

#include <bit>
#include <cstdio>
#include <random>

using namespace forerun::quantize;

namespace {

constexpr int kColumns = 256, kRows = 19;  // no width divides the blocks, so the last vector is partly filled

// Rows of zeros, of one value, of random bits (with NaN and infinity, unless `finite`), and of many magnitudes.
std::vector<float> sample(std::mt19937& random, bool finite) {
    std::vector<float> values(kRows * kColumns);
    for (int i = kColumns; i < kRows * kColumns; ++i) {
        const int row = i / kColumns;
        const float unit = std::bit_cast<float>(uint32_t(row * 8 - 24) << 23);
        if (row == 1) values[i] = 0.3f;
        if (row == 2) values[i] = std::bit_cast<float>(uint32_t(random() & (finite ? 0xbfffffff : ~0u)));
        if (row == 3) values[i] = std::bit_cast<float>(uint32_t(random() & 0x8000ffff));
        if (row > 3) values[i] = (int(random() % 2001) - 1000) * unit;
    }
    if (!finite) values[5] = __builtin_inff(), values[40] = __builtin_nanf("");
    return values;
}

}  // namespace

int main() {
    std::mt19937 random(1);
    const std::vector<EncoderSet> sets = usable_encoder_sets();
    uint64_t hash = 0;
    for (int round = 0; round < 8; ++round) {
        const bool finite = round < 4, guided = round % 2;
        const Source source = round % 4 < 2 ? Source::kF32 : finite ? Source::kBF16 : Source::kF16;
        std::vector<float> values = sample(random, finite), importance = sample(random, finite);
        if (source == Source::kBF16)
            for (float& pair : values) pair = std::bit_cast<float>((std::bit_cast<uint32_t>(pair) >> 16) * 0x10001);
        importance.resize(guided ? kRows * kColumns : 0);
        const std::span bytes(reinterpret_cast<const uint8_t*>(values.data()), 4 * values.size());

        for (const Encoder& encoder : std::span(sets[0].encoders, sets[0].count)) {
            const size_t count = values.size() * (source == Source::kF32 ? 1 : 2);
            std::vector<uint8_t> expected, out(count / encoder.block * encoder.bytes);
            for (const EncoderSet& set : sets) {
                const float largest = encode(set, int(source), bytes, encoder.type, importance, out);
                if (expected.empty()) expected = out;
                if ((largest == largest) != finite || (finite && out != expected)) {
                    std::fprintf(stderr, "type %d differs in round %d\n", encoder.type, round);
                    return 1;
                }
            }
            if (finite)
                for (const uint8_t byte : out) hash = (hash ^ byte) * 0x100000001b3;
        }
    }
    std::printf("%016llx\n", static_cast<unsigned long long>(hash));
}
