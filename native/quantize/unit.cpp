// The encoders, compiled once for each vector width. All but the table has internal linkage, so that the linker cannot
// hand one width's code to another.
#include <initializer_list>
#include <utility>

#include "encoders.h"

namespace forerun::quantize {
namespace {

// clang-format off
#include "lanes.h"
#include "search.h"
#include "layouts.h"
// clang-format on

// Reads `count` values from each lane's address.
void gather(Source source, const uint8_t* const (&from)[kLanes], int count, F32* to) {
    for (int offset = 0; offset < count * (source == Source::kF32 ? 4 : 2); offset += sizeof(U32)) {
        U32 words[kLanes];
#pragma GCC unroll 16
        for (int lane = 0; lane < kLanes; ++lane) __builtin_memcpy(&words[lane], from[lane] + offset, sizeof(U32));
        transpose(words);
        for (const U32 word : words) {
            if (source == Source::kF32) {
                *to++ = F32(word);
            } else {
                *to++ = source == Source::kF16 ? from_half(word) : F32(word << 16);
                *to++ = source == Source::kF16 ? from_half(word >> 16) : F32(word & 0xffff0000);
            }
        }
    }
}

template <class Type>
float run(const Job& job) {
    const size_t stride = Type::kSize * (job.source == Source::kF32 ? 4 : 2);
    I32 largest{};  // as integers, magnitudes keep their order and NaN is above infinity
    for (size_t first = 0; first < job.blocks; first += kLanes) {
        const int used = job.blocks - first < kLanes ? job.blocks - first : kLanes;
        typename Type::In in;
        const uint8_t* from[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) from[lane] = job.values + (first + (lane < used ? lane : 0)) * stride;
        gather(job.source, from, Type::kSize, in.values);
        for (const F32 value : in.values) largest = I32(magnitude(value)) > largest ? I32(magnitude(value)) : largest;
        if ((in.guided = job.importance)) {
            for (int lane = 0; lane < kLanes; ++lane) {
                const float* columns = job.importance + (first + lane) % job.blocks_in_row * Type::kSize;
                from[lane] = reinterpret_cast<const uint8_t*>(columns);
            }
            gather(Source::kF32, from, Type::kSize, in.importance);
        }

        typename Type::Out out;
        Type::encode(in, out);
        for (int lane = 0; lane < used; ++lane) {
            uint8_t* block = job.out + (first + lane) * Type::kBytes;
            for (int byte = 0; byte < Type::kBytes; byte += 4) {
                const uint32_t word = out.words[byte / 4][lane];
                if (byte + 4 <= Type::kBytes) {
                    __builtin_memcpy(block + byte, &word, 4);
                } else {
                    __builtin_memcpy(block + byte, &word, Type::kBytes % 4);
                }
            }
        }
    }
    for (int lane = 1; lane < kLanes; ++lane) largest[0] = largest[lane] > largest[0] ? largest[lane] : largest[0];
    return F32(largest)[0];
}

template <class... Types>
constexpr Encoder kTable[] = {{Types::kType, Types::kSize, Types::kBytes, run<Types>}...};

template <class... Types>
constexpr EncoderSet kSet{kTable<Types...>, sizeof...(Types)};

}  // namespace

extern const EncoderSet FORERUN_SYMBOL =
    kSet<Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4>;

}  // namespace forerun::quantize
