// Vectors in which each lane holds a different block. Nothing is ever summed across lanes, and every operation is one
// that IEEE 754 defines exactly, so a block's bytes depend neither on its neighbours nor on the machine.
#pragma once

inline constexpr int kLanes = FORERUN_LANES;
using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));

inline F32 all(float value) { return value - F32{}; }
inline F32 magnitude(F32 x) { return F32(I32(x) & 0x7fffffff); }
inline F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }
inline I32 to_int(F32 x) { return __builtin_convertvector(x, I32); }
inline F32 inverse(F32 x) { return x != 0 ? 1 / x : F32{}; }

// These three turn NaN into a bound. Everything that becomes an integer passes through them.
inline F32 at_least(F32 x, F32 low) { return x > low ? x : low; }
inline F32 at_most(F32 x, F32 high) { return x < high ? x : high; }
inline F32 clamped(F32 x, float low, float high) { return at_most(at_least(x, all(low)), all(high)); }

// To the nearest whole number, for magnitudes below 2^22.
inline F32 rounded(F32 x) { return x + 0x1.8p23f - 0x1.8p23f; }

inline F32 square_root(F32 x) {
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
}

// Of the two, the one that lies further from zero; the first if they tie.
inline F32 further(F32 a, F32 b) { return magnitude(b) > magnitude(a) ? b : a; }

inline F32 from_half(U32 half) {
    const I32 bits = I32(half & 0x7fff);
    const I32 normal = (bits << 13) + (bits < 0x7c00 ? 112 << 23 : 224 << 23);
    return F32(U32(bits < 0x400 ? I32(to_float(bits) * 0x1p-24f) : normal) | (half & 0x8000) << 16);
}

// Rounds to even, and saturates.
inline U32 to_half(F32 x) {
    const F32 size = at_most(magnitude(x), all(65504));
    const U32 normal = (U32(size) - (112 << 23) + 0xfff + (U32(size) >> 13 & 1)) >> 13;
    const U32 subnormal = U32(size + 0.5f) & 0x7ff;  // the sum's last bit is worth 2^-24
    return (size < 0x1p-14f ? subnormal : normal) | (x == x ? U32(x) >> 16 & 0x8000 : U32{});
}

inline F32 as_half(F32 x) { return from_half(to_half(x)); }

template <int Half, int... Lane>
inline U32 interleaved(U32 a, U32 b, std::integer_sequence<int, Lane...>) {
    return U32{(Lane % 2 ? b : a)[Half * kLanes / 2 + Lane / 2]...};
}

inline void transpose(U32 (&rows)[kLanes]) {
    constexpr std::make_integer_sequence<int, kLanes> lanes;
#pragma GCC unroll 4
    for (int round = 1; round < kLanes; round *= 2) {
        U32 mixed[kLanes];
#pragma GCC unroll 8
        for (int i = 0; i < kLanes / 2; ++i) {
            mixed[2 * i] = interleaved<0>(rows[i], rows[i + kLanes / 2], lanes);
            mixed[2 * i + 1] = interleaved<1>(rows[i], rows[i + kLanes / 2], lanes);
        }
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
    }
}
