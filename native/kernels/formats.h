// GGUF's weight types.
//
// A packed block is the same block of 16 rows of the file, interleaved field by field: 4 bytes at a time within the
// type's "words", and one scale at a time outside them. So it has the file's size and offsets (times 16), a vector
// lane is an output column, and a type is decoded by the bit operations that would decode one row.
//
// Every quantised type is weight = scale(group) * (quant - kOffset) + minimum(group).
#pragma once

// One vector's worth of the columns of a packed block. Offsets are those of the file's block.
struct Columns {
    const uint8_t* block;
    int first;

    INLINE const uint8_t* at(int offset, int size) const { return block + offset * kPanel + first * size; }
    INLINE U32 word(int offset) const { return load<U32>(at(offset, 4)); }
    INLINE F32 half(int offset) const { return load_halves(at(offset, 2)); }

    // From each byte of a word, `count` bits starting at bit `from`, moved to bit `to`.
    INLINE U32 bits(int offset, int from, int count, int to = 0) const {
        const U32 moved = from >= to ? word(offset) >> (from - to) : word(offset) << (to - from);
        return moved & (((1u << count) - 1) << to) * 0x01010101u;
    }
    // The usual run of 16 bytes: 16 low nibbles, then 16 high ones.
    INLINE U32 nibbles(int offset, int index) const { return bits(offset + index % 16, index / 16 * 4, 4); }
};

INLINE I32 byte_of(U32 word, int index) { return I32(word >> 8 * index & 0xff); }

struct Shape {
    int type, block, bytes;
    int words_begin, words_end;
    int group = 32;
    int largest = 15;  // of the quants' magnitudes
    int offset = 0;
    bool has_minimum = false;
    int scale_bytes = 2;
};

// In each type, `quants` gives the four from `index` on, and `adjust` may rewrite a word as it is packed.
struct Format {
    static uint32_t adjust(int /*offset*/, uint32_t word) { return word; }
};

// 8-bit quants are stored as the instruction set can multiply them.
inline constexpr int kByteOffset = kNeedsUnsignedWeights ? 128 : 0;

struct Q4_0 : Format {
    static constexpr Shape kShape{.type = 2, .block = 32, .bytes = 18, .words_begin = 2, .words_end = 18, .offset = 8};
    INLINE static U32 quants(Columns c, int index) { return c.nibbles(2, index); }
    INLINE static F32 scale(Columns c, int) { return c.half(0); }
};

struct Q4_1 : Format {
    static constexpr Shape kShape{
        .type = 3, .block = 32, .bytes = 20, .words_begin = 4, .words_end = 20, .has_minimum = true};
    INLINE static U32 quants(Columns c, int index) { return c.nibbles(4, index); }
    INLINE static F32 scale(Columns c, int) { return c.half(0); }
    INLINE static F32 minimum(Columns c, int) { return c.half(2); }
};

// A word of fifth bits at offset High, then nibbles.
template <int High>
struct FiveBits {
    // Bit i moves to byte i % 4, where quant i will be.
    static uint32_t adjust(int offset, uint32_t word) {
        if (offset != High) return word;
        uint32_t spread = 0;
        UNROLL for (int i = 0; i < 8; ++i) spread |= ((word >> 4 * i & 15) * 0x00204081u & 0x01010101u) << i;
        return spread;
    }
    INLINE static U32 quants(Columns c, int index) {
        return c.nibbles(High + 4, index) | c.bits(High, index / 4, 1, 4);
    }
    INLINE static F32 scale(Columns c, int) { return c.half(0); }
};

struct Q5_0 : FiveBits<2> {
    static constexpr Shape kShape{
        .type = 6, .block = 32, .bytes = 22, .words_begin = 2, .words_end = 22, .largest = 31, .offset = 16};
};

struct Q5_1 : FiveBits<4> {
    static constexpr Shape kShape{
        .type = 7, .block = 32, .bytes = 24, .words_begin = 4, .words_end = 24, .largest = 31, .has_minimum = true};
    INLINE static F32 minimum(Columns c, int) { return c.half(2); }
};

struct Q8_0 {
    static constexpr Shape kShape{
        .type = 8, .block = 32, .bytes = 34, .words_begin = 2, .words_end = 34, .largest = 128, .offset = kByteOffset};
    static uint32_t adjust(int, uint32_t word) { return word ^ kByteOffset * 0x01010101u; }
    INLINE static U32 quants(Columns c, int index) { return c.word(2 + index); }
    INLINE static F32 scale(Columns c, int) { return c.half(0); }
};

// Runs of 32 bytes that each hold 128 two-bit fields.
INLINE U32 two_bits(Columns c, int offset, int index, int to = 0) {
    return c.bits(offset + index / 128 * 32 + index % 32, index % 128 / 32 * 2, 2, to);
}

struct Q2_K : Format {
    static constexpr Shape kShape{.type = 10,
                                  .block = 256,
                                  .bytes = 84,
                                  .words_begin = 0,
                                  .words_end = 80,
                                  .group = 16,
                                  .largest = 3,
                                  .has_minimum = true};
    INLINE static U32 quants(Columns c, int index) { return two_bits(c, 16, index); }
    INLINE static F32 scale(Columns c, int g) { return c.half(80) * to_float(byte_of(c.bits(g & ~3, 0, 4), g % 4)); }
    INLINE static F32 minimum(Columns c, int g) { return -c.half(82) * to_float(byte_of(c.bits(g & ~3, 4, 4), g % 4)); }
};

struct Q3_K : Format {
    static constexpr Shape kShape{.type = 11,
                                  .block = 256,
                                  .bytes = 110,
                                  .words_begin = 0,
                                  .words_end = 108,
                                  .group = 16,
                                  .largest = 7,
                                  .offset = 4};
    INLINE static U32 quants(Columns c, int index) {
        return two_bits(c, 32, index) | c.bits(index % 32, index / 32, 1, 2);
    }
    INLINE static F32 scale(Columns c, int g) {
        const U32 four = c.bits(96 + (g & 4), g / 8 * 4, 4) | c.bits(104, g / 4 * 2, 2, 4);
        return c.half(108) * to_float(byte_of(four, g % 4) - 32);
    }
};

// Two halves, then 8 scales and 8 minimums of 6 bits in 12 bytes.
struct SixBitScales : Format {
    INLINE static F32 field(Columns c, int kind, int g) {
        const int own = 4 + 4 * kind;
        const U32 four = g < 4 ? c.bits(own, 0, 6) : c.bits(12, 4 * kind, 4) | c.bits(own, 6, 2, 4);
        return to_float(byte_of(four, g % 4));
    }
    INLINE static F32 scale(Columns c, int g) { return c.half(0) * field(c, 0, g); }
    INLINE static F32 minimum(Columns c, int g) { return -c.half(2) * field(c, 1, g); }
    INLINE static U32 low_bits(Columns c, int offset, int index) {
        return c.bits(offset + index / 64 * 32 + index % 32, index % 64 / 32 * 4, 4);
    }
};

struct Q4_K : SixBitScales {
    static constexpr Shape kShape{
        .type = 12, .block = 256, .bytes = 144, .words_begin = 4, .words_end = 144, .has_minimum = true};
    INLINE static U32 quants(Columns c, int index) { return low_bits(c, 16, index); }
};

struct Q5_K : SixBitScales {
    static constexpr Shape kShape{
        .type = 13, .block = 256, .bytes = 176, .words_begin = 4, .words_end = 176, .largest = 31, .has_minimum = true};
    INLINE static U32 quants(Columns c, int index) {
        return low_bits(c, 48, index) | c.bits(16 + index % 32, index / 32, 1, 4);
    }
};

struct Q6_K : Format {
    static constexpr Shape kShape{.type = 14,
                                  .block = 256,
                                  .bytes = 210,
                                  .words_begin = 0,
                                  .words_end = 208,
                                  .group = 16,
                                  .largest = 63,
                                  .offset = 32};
    INLINE static U32 quants(Columns c, int index) {
        return c.bits(index / 128 * 64 + index % 64, index % 128 / 64 * 4, 4) | two_bits(c, 128, index, 4);
    }
    INLINE static F32 scale(Columns c, int g) {
        return c.half(208) * to_float(I32(c.word(192 + (g & ~3)) << (24 - g % 4 * 8)) >> 24);
    }
};

// The values that a nibble stands for, as quants.
struct Codebook {
    uint8_t quants[16];
    constexpr Codebook(int offset, const int (&values)[16]) {
        for (int i = 0; i < 16; ++i) quants[i] = static_cast<uint8_t>(values[i] + offset);
    }
};

inline constexpr Codebook kNonLinear(kByteOffset,
                                     {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113});
inline constexpr Codebook kDoubledFp4(12, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12});

struct IQ4_NL : Format {
    static constexpr Shape kShape{
        .type = 20, .block = 32, .bytes = 18, .words_begin = 2, .words_end = 18, .largest = 127, .offset = kByteOffset};
    INLINE static U32 quants(Columns c, int index) { return look_up(kNonLinear.quants, c.nibbles(2, index)); }
    INLINE static F32 scale(Columns c, int) { return c.half(0); }
};

struct IQ4_XS : Format {
    static constexpr Shape kShape{.type = 23,
                                  .block = 256,
                                  .bytes = 136,
                                  .words_begin = 4,
                                  .words_end = 136,
                                  .largest = 127,
                                  .offset = kByteOffset};
    INLINE static U32 quants(Columns c, int index) {
        return look_up(kNonLinear.quants, c.nibbles(8 + index / 32 * 16, index % 32));
    }
    INLINE static F32 scale(Columns c, int g) {
        const U32 six_bits = (c.word(4) >> 4 * g & 15) | (load_shorts(c.at(2, 2)) >> 2 * g & 3) << 4;
        return c.half(0) * to_float(I32(six_bits) - 32);
    }
};

struct MXFP4 : Format {
    static constexpr Shape kShape{.type = 39,
                                  .block = 32,
                                  .bytes = 17,
                                  .words_begin = 1,
                                  .words_end = 17,
                                  .largest = 24,
                                  .offset = 12,
                                  .scale_bytes = 1};
    INLINE static U32 quants(Columns c, int index) { return look_up(kDoubledFp4.quants, c.nibbles(1, index)); }
    INLINE static F32 scale(Columns c, int) {  // 2^(exponent - 128), which is subnormal for the first two
        const U32 exponent = U32(load_bytes(c.at(0, 1))) & 0xff;
        return F32(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
    }
};

// Float types have blocks of one weight, which `value` gives.
struct Float32 : Format {
    static constexpr Shape kShape{.type = 0, .block = 1, .bytes = 4, .words_begin = 0, .words_end = 4};
    INLINE static F32 value(Columns c) { return F32(c.word(0)); }
};

struct Float16 : Format {
    static constexpr Shape kShape{.type = 1, .block = 1, .bytes = 2, .words_begin = 0, .words_end = 0};
    INLINE static F32 value(Columns c) { return c.half(0); }
};

struct BFloat16 : Format {
    static constexpr Shape kShape{.type = 30, .block = 1, .bytes = 2, .words_begin = 0, .words_end = 0};
    INLINE static F32 value(Columns c) { return F32(load_shorts(c.at(0, 2)) << 16); }
};

template <class F>
void pack(const uint8_t* rows, int columns, int blocks, uint8_t* panel) {
    constexpr Shape kShape = F::kShape;
    const size_t row_bytes = size_t{kShape.bytes} * blocks;
    if (columns < kPanel) __builtin_memset(panel, 0, row_bytes * kPanel);
    for (int b = 0; b < blocks; ++b, rows += kShape.bytes, panel += kShape.bytes * kPanel) {
        for (int column = 0; column < columns; ++column) {
            const uint8_t* from = rows + column * row_bytes;
            const auto copy_scales = [&](int begin, int end) LAMBDA {
                for (int at = begin; at < end; at += kShape.scale_bytes) {
                    __builtin_memcpy(panel + at * kPanel + column * kShape.scale_bytes, from + at, kShape.scale_bytes);
                }
            };
            copy_scales(0, kShape.words_begin);
            UNROLL for (int at = kShape.words_begin; at < kShape.words_end; at += 4) {
                store(panel + at * kPanel + column * 4, F::adjust(at, load<uint32_t>(from + at)));
            }
            copy_scales(kShape.words_end, kShape.bytes);
        }
    }
}

// Whether a type's quants are signed bytes.
constexpr bool is_signed(const Shape& shape) { return shape.largest > 63 && shape.offset == 0; }

template <class F>
void read_column(const uint8_t* panel, int column, int blocks, float* out) {
    constexpr Shape kShape = F::kShape;
    const int lane = column % kLanes;
    for (int b = 0; b < blocks; ++b, panel += kShape.bytes * kPanel) {
        const Columns columns{panel, column - lane};
        if constexpr (kShape.block == 1) {
            *out++ = F::value(columns)[lane];
        } else {
            for (int index = 0; index < kShape.block; index += 4) {
                const uint32_t four = F::quants(columns, index)[lane];
                const float scale = F::scale(columns, index / kShape.group)[lane];
                float minimum = 0;
                if constexpr (kShape.has_minimum) minimum = F::minimum(columns, index / kShape.group)[lane];
                for (int shift = 0; shift < 32; shift += 8) {
                    const int quant = is_signed(kShape) ? int8_t(four >> shift) : uint8_t(four >> shift);
                    *out++ = scale * static_cast<float>(quant - kShape.offset) + minimum;
                }
            }
        }
    }
}
