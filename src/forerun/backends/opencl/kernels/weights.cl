// Reads the weight type that is defined, in blocks of BLOCK_VALUES values and BLOCK_BYTES bytes.
//
// A panel interleaves the blocks of 16 outputs, field by field (see `matrices.py`). So a vector's lanes are outputs,
// neighbouring work-items read neighbouring bytes, and the offsets below are those of a block in a GGUF file.

typedef struct {
    global const uchar* start;
    int vector;  // within the panel
} Block;

// The block that holds input `k` of a vector of outputs.
INLINE Block block_of(global const uchar* matrix, int inputs, int vector, int k) {
    const size_t panel = vector / (16 / LANES), blocks = (inputs + BLOCK_VALUES - 1) / BLOCK_VALUES;
    const Block block = {matrix + (panel * blocks + k / BLOCK_VALUES) * 16 * BLOCK_BYTES, vector % (16 / LANES)};
    return block;
}

#define FIELD(type, offset) ((global const type*)(b.start + 16 * (offset)))
#define WORD(offset) FIELD(uintN, offset)[b.vector]
#define HALF(offset) JOIN(vloada_half, LANES)(b.vector, FIELD(half, offset))
#define BYTE(offset) (WORD((offset) & ~3) >> 8 * ((offset) & 3) & 255)
// From each of four bytes, `count` bits that begin at bit `first`.
#define BITS(offset, first, count) (WORD(offset) >> (first) & 0x01010101u * ((1 << (count)) - 1))
#define REAL(whole) JOIN(convert_, floatN)(JOIN(as_int, LANES)(whole))

// A weight is step × quant + offset. Sixteen in a row share these.
typedef struct {
    floatN step, offset;
} Scale;

INLINE Scale scale(floatN step, floatN offset) {
    const Scale both = {step, offset};
    return both;
}

INLINE Scale centred(floatN step, float middle) { return scale(step, -middle * step); }

// Each type has `scale_of`, and `quants`: those of weights k to k + 3 of a block, in the bytes of a word.

#if defined(Q4_0) || defined(Q4_1) || defined(Q5_0) || defined(Q5_1)

INLINE Scale scale_of(Block b, int k) {
#if defined(Q4_0)
    return centred(HALF(0), 8);
#elif defined(Q5_0)
    return centred(HALF(0), 16);
#else
    return scale(HALF(0), HALF(2));
#endif
}

INLINE uintN quants(Block b, int k) {
    const uintN low = BITS(BLOCK_BYTES - 16 + k % 16, k / 16 * 4, 4);
#if defined(Q5_0) || defined(Q5_1)
    return low | (((WORD(BLOCK_BYTES - 20) >> k & 15) * 0x02040810u) & 0x10101010u);  // four bits, to four bytes
#else
    return low;
#endif
}

#elif defined(Q8_0)

INLINE Scale scale_of(Block b, int k) { return centred(HALF(0), 128); }
INLINE uintN quants(Block b, int k) { return WORD(2 + k) ^ 0x80808080u; }

#elif defined(Q2_K)

INLINE Scale scale_of(Block b, int k) {
    return scale(HALF(80) * REAL(BYTE(k / 16) & 15), -HALF(82) * REAL(BYTE(k / 16) >> 4));
}
INLINE uintN quants(Block b, int k) { return BITS(16 + k / 128 * 32 + k % 32, k / 32 % 4 * 2, 2); }

#elif defined(Q3_K)

INLINE Scale scale_of(Block b, int k) {
    const int i = k / 16;
    const uintN low = BYTE(96 + i % 8) >> i / 8 * 4 & 15, high = BYTE(104 + i % 4) >> i / 4 * 2 & 3;
    return centred(HALF(108) * (REAL(low | high << 4) - 32), 4);
}
INLINE uintN quants(Block b, int k) {
    return BITS(32 + k / 128 * 32 + k % 32, k / 32 % 4 * 2, 2) | BITS(k % 32, k / 32, 1) << 2;
}

#elif defined(Q4_K) || defined(Q5_K)

INLINE Scale scale_of(Block b, int k) {
    const int i = k / 32 % 4;
    uintN step = BYTE(4 + i) & 63, least = BYTE(8 + i) & 63;
    if (k >= 128) {
        step = (BYTE(12 + i) & 15) | BYTE(4 + i) >> 6 << 4;
        least = BYTE(12 + i) >> 4 | BYTE(8 + i) >> 6 << 4;
    }
    return scale(HALF(0) * REAL(step), -HALF(2) * REAL(least));
}

INLINE uintN quants(Block b, int k) {
    const uintN low = BITS(BLOCK_BYTES - 128 + k / 64 * 32 + k % 32, k / 32 % 2 * 4, 4);
#if defined(Q5_K)
    return low | BITS(16 + k % 32, k / 32, 1) << 4;
#else
    return low;
#endif
}

#elif defined(Q6_K)

INLINE Scale scale_of(Block b, int k) { return centred(HALF(208) * (REAL(BYTE(192 + k / 16) ^ 128) - 128), 32); }
INLINE uintN quants(Block b, int k) {
    return BITS(k / 128 * 64 + k % 64, k / 64 % 2 * 4, 4) | BITS(128 + k / 128 * 32 + k % 32, k / 32 % 4 * 2, 2) << 4;
}

#else

INLINE Scale scale_of(Block b, int k) { return scale(1, 0); }

#endif

// Weights k to k + 3 of a block.
INLINE void decode(Block b, Scale s, int k, floatN weights[4]) {
    UNROLLED for (int i = 0; i < 4; ++i) {
#if defined(F32)
        weights[i] = FIELD(floatN, 4 * (k + i))[b.vector];
#elif defined(F16)
        weights[i] = HALF(2 * (k + i));
#elif defined(BF16)
        weights[i] = JOIN(as_, floatN)(JOIN(convert_, uintN)(FIELD(JOIN(ushort, LANES), 2 * (k + i))[b.vector]) << 16);
#else
        weights[i] = fma(s.step, REAL(quants(b, k) >> 8 * i & 255), s.offset);
#endif
    }
}
