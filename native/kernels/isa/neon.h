// NEON, with or without the dot-product instructions. Both multiply signed bytes, which every weight here fits.
#pragma once

inline constexpr bool kHasDot = FORERUN_DOT;
inline constexpr bool kNeedsUnsignedWeights = false;
inline constexpr TileShape kStreamedTile{kHasDot ? 2 : 1, kHasDot ? 4 : 8}, kBlockedTile{kHasDot ? 4 : 2, 3};
inline constexpr TileShape kFloatTile{4, 6};

INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
INLINE F32 load_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
INLINE U32 load_shorts(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }
INLINE I32 load_bytes(const void* from) { return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))))); }
INLINE Shorts load_bytes_as_shorts(const void* from) {
    return Shorts(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
}
INLINE void store_halves(void* to, F32 x) { store(to, vcvt_f16_f32(x)); }

INLINE void store_bytes(void* to, I32 x) {
    const int16x4_t shorts = vmovn_s32(x);
    store(to, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

INLINE U32 look_up(const uint8_t* table, U32 indices) { return U32(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices))); }

// In assembly because GCC multiplies by shifting and adding.
INLINE U32 triple_bytes(U32 x) {
    U32 tripled;
    asm("mul %0.16b, %1.16b, %2.16b" : "=w"(tripled) : "w"(x), "w"(vdupq_n_u8(3)));
    return tripled;
}

inline constexpr uint32_t kTritFlip = 0;

INLINE U32 add_leading_trits(U32 bytes, U32 fractions) {
    const uint8x16_t whole = uint8x16_t(fractions), three_quarters = vhaddq_u8(whole, vshrq_n_u8(whole, 1));
    return U32(vsraq_n_u8(uint8x16_t(bytes), three_quarters, 6));
}

#if FORERUN_DOT
template <bool Shared>
INLINE I32 add_dots(I32 sum, U32 weights, const int8_t* four) {
    return vdotq_s32(sum, int8x16_t(weights), int8x16_t(splat<U32>(load<uint32_t>(four))));
}
#else
template <bool Signed>
INLINE I16 multiply_pairs(U32 weights, U32 activations) {
    const int8x16_t w = int8x16_t(weights), x = int8x16_t(activations);
    return vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x));
}

INLINE I32 add_pairs(I32 sum, I16 pairs) { return vpadalq_s16(sum, pairs); }

INLINE I32 weigh_pairs(I16 pairs, I16 factors) {
    return vpaddq_s32(vmull_s16(vget_low_s16(pairs), vget_low_s16(factors)), vmull_high_s16(pairs, factors));
}
#endif
