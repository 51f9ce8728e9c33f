// GGUF's quantised types: the grid of each, and where its fields lie in a block. kernels/formats/ reads them.
#pragma once

// One block in each lane.
template <int Size>
struct Input {
    F32 values[Size], importance[Size];
    bool guided;  // whether `importance` is set

    // What an error in each value costs. Large values count for more than their share of the squared error: a plain
    // fit would clip and shrink them, and they carry much of what a model has learnt.
    const F32* weights() {
        F32 top{};
        for (int i = 0; guided && i < Size; ++i) top = at_least(importance[i], top);
        const F32 per_top = inverse(top);
        for (int first = 0; first < Size; first += 32) {
            F32 squares{};
            for (int i = first; i < first + 32; ++i) squares += values[i] * values[i];
            const F32 typical = square_root(squares / 32);
            for (int i = first; i < first + 32; ++i) {
                // A column that the sample never used still counts a little.
                const F32 share = guided ? clamped(importance[i] * per_top, 1e-7f, 1) : all(1);
                importance[i] = share * (typical + magnitude(values[i]));
            }
        }
        return importance;
    }
};

template <int Bytes>
struct Output {
    U32 words[(Bytes + 3) / 4]{};

    // Puts `count` bits of `field`, from its bit `from` on, at bit `to` of a byte.
    [[gnu::always_inline]] void bits(int byte, int to, I32 field, int from, int count) {
        words[byte / 4] |= (U32(field) >> from & ((1u << count) - 1)) << (byte % 4 * 8 + to);
    }
    void half(int byte, F32 value) { bits(byte, 0, I32(to_half(value)), 0, 16); }

    // Runs of `Run` bytes: the lowest `Count` bits of each hold the first codes, the next bits the next, and so on.
    template <int Count, int Run, int Size>
    void planes(int byte, const I32 (&codes)[Size], int from = 0) {
        constexpr int kPerRun = Run * 8 / Count;
        for (int first = 0; first < Size; first += 4) {
            const int at = byte + first / kPerRun * Run + first % Run, to = first % kPerRun / Run * Count;
#pragma GCC unroll 4
            for (int i = 0; i < 4; ++i) bits(at + i, to, codes[first + i], from, Count);
        }
    }
};

template <int Type, int Size, int Bytes>
struct Layout {
    static constexpr int kType = Type, kSize = Size, kBytes = Bytes;
    using In = Input<Size>;
    using Out = Output<Bytes>;
};

template <class Grid>
Line search_block(Input<32>& in, I32* codes) {
    const Group<Grid, 32> group(in.values, in.weights());
    const Line ideal = group.search(false), line{as_half(ideal.scale), as_half(ideal.offset)};
    group.encode(line, codes);
    return line;
}

// Q4_0, Q4_1, Q5_0 and Q5_1. Without importance the grid just spans the values, which gives llama.cpp's bytes.
template <int Type, int Bits, bool Affine>
struct Plain : Layout<Type, 32, 2 + 2 * Affine + 4 * Bits> {
    static constexpr int kTop = (1 << Bits) - 1, kLow = Affine ? 0 : -(1 << (Bits - 1));
    using Grid = Integers<kLow, kLow + kTop>;

    static Line span(const Input<32>& in, I32* codes) {
        const Group<Grid, 32> group(in.values, nullptr);
        const Line line = Affine ? Line{(group.highest() - group.lowest()) / kTop, group.lowest()}
                                 : Line{group.extreme() / Grid::kLow};
        const F32 per_level = inverse(line.scale);
        for (int i = 0; i < 32; ++i)
            codes[i] = to_int(clamped((in.values[i] - line.offset) * per_level + (0.5f - kLow), 0, kTop));
        return line;
    }

    static void encode(Input<32>& in, typename Plain::Out& out) {
        I32 codes[32];
        const Line line = in.guided ? search_block<Grid>(in, codes) : span(in, codes);
        out.half(0, line.scale);
        if (Affine) out.half(2, line.offset);
        for (int i = 0; Bits == 5 && i < 32; ++i) out.bits(2 + 2 * Affine + i / 8, i % 8, codes[i], 4, 1);
        out.template planes<4, 16>(Plain::kBytes - 16, codes);
    }
};

using Q4_0 = Plain<2, 4, false>;
using Q4_1 = Plain<3, 4, true>;
using Q5_0 = Plain<6, 5, false>;
using Q5_1 = Plain<7, 5, true>;

struct Q8_0 : Layout<8, 32, 34> {
    using Grid = Integers<-127, 127>;

    static void encode(In& in, Out& out) {
        I32 codes[32];
        F32 scale;
        if (in.guided) {
            scale = search_block<Grid>(in, codes).scale;
            for (I32& code : codes) code -= 127;
        } else {
            scale = magnitude(Group<Grid, 32>(in.values, nullptr).extreme()) / 127;
            const F32 per_level = inverse(scale);
            for (int i = 0; i < 32; ++i) {  // halves round away from zero
                const F32 level = clamped(in.values[i] * per_level, -127, 127);
                codes[i] = to_int(level) + to_int(2 * (level - to_float(to_int(level))));
            }
        }
        out.half(0, scale);
        out.planes<8, 32>(2, codes);
    }
};

struct Q2_K : Layout<10, 256, 84> {
    static void encode(In& in, Out& out) {
        const Superblock<Integers<0, 3>, 16, Integers<0, 15>> block(in.values, in.weights());
        for (int g = 0; g < 16; ++g) out.bits(g, 0, block.scale_code(g) | block.offset_code(g) << 4, 0, 8);
        out.planes<2, 32>(16, block.codes);
        out.half(80, block.unit.scale);
        out.half(82, -block.unit.offset);
    }
};

struct Q3_K : Layout<11, 256, 110> {
    static void encode(In& in, Out& out) {
        const Superblock<Integers<-4, 3>, 16, Integers<-32, 31>> block(in.values, in.weights());
        I32 scales[16];
        for (int g = 0; g < 16; ++g) scales[g] = block.scale_code(g);
        out.planes<1, 32>(0, block.codes, 2);
        out.planes<2, 32>(32, block.codes);
        out.planes<4, 8>(96, scales);
        out.planes<2, 4>(104, scales, 4);
        out.half(108, block.unit.scale);
    }
};

// Q4_K and Q5_K.
template <int Type, int Bits>
struct SixBitSteps : Layout<Type, 256, 16 + 32 * Bits> {
    static void encode(Input<256>& in, typename SixBitSteps::Out& out) {
        const Superblock<Integers<0, (1 << Bits) - 1>, 32, Integers<0, 63>> block(in.values, in.weights());
        out.half(0, block.unit.scale);
        out.half(2, -block.unit.offset);
        for (int kind = 0; kind < 2; ++kind) {
            const auto step = [&](int g) { return kind ? block.offset_code(g) : block.scale_code(g); };
            for (int g = 0; g < 4; ++g) {
                out.bits(4 + 4 * kind + g, 0, step(g), 0, 6);
                out.bits(4 + 4 * kind + g, 6, step(g + 4), 4, 2);
                out.bits(12 + g, 4 * kind, step(g + 4), 0, 4);
            }
        }
        if (Bits == 5) out.template planes<1, 32>(16, block.codes, 4);
        out.template planes<4, 32>(SixBitSteps::kBytes - 128, block.codes);
    }
};

using Q4_K = SixBitSteps<12, 4>;
using Q5_K = SixBitSteps<13, 5>;

struct Q6_K : Layout<14, 256, 210> {
    static void encode(In& in, Out& out) {
        const Superblock<Integers<-32, 31>, 16, Integers<-128, 127>> block(in.values, in.weights());
        out.planes<4, 64>(0, block.codes);
        out.planes<2, 32>(128, block.codes, 4);
        for (int g = 0; g < 16; ++g) out.bits(192 + g, 0, block.scale_code(g) - 128, 0, 8);
        out.half(208, block.unit.scale);
    }
};

using NonLinear = Codebook<-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;

struct IQ4_NL : Layout<20, 32, 18> {
    static void encode(In& in, Out& out) {
        I32 codes[32];
        out.half(0, search_block<NonLinear>(in, codes).scale);
        out.planes<4, 16>(2, codes);
    }
};

struct IQ4_XS : Layout<23, 256, 136> {
    static void encode(In& in, Out& out) {
        const Superblock<NonLinear, 32, Integers<-32, 31>> block(in.values, in.weights());
        out.half(0, block.unit.scale);
        for (int g = 0; g < 8; ++g) {
            out.bits(2 + g / 4, g % 4 * 2, block.scale_code(g), 4, 2);
            out.bits(4 + g / 2, g % 2 * 4, block.scale_code(g), 0, 4);
        }
        out.planes<4, 16>(8, block.codes);
    }
};

// A sign and a magnitude, times a power of two. The first power tried puts the largest value in [8, 16), which is
// exact for values that were MXFP4 before; its two neighbours are taken only if they are better.
struct MXFP4 : Layout<39, 32, 17> {
    using Grid = Codebook<0, 1, 2, 3, 4, 6, 8, 12>;

    static void encode(In& in, Out& out) {
        const Group<Grid, 32> values(in.values, nullptr);
        const I32 exponent = to_int(at_least(to_float(I32(magnitude(values.extreme())) >> 23) - 2, F32{}));
        const F32 power = F32(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);  // 2^(exponent - 128)
        I32 negative[32], codes[32];
        for (int i = 0; i < 32; ++i) negative[i] = in.values[i] < 0, in.values[i] = magnitude(in.values[i]) / power;

        const Group<Grid, 32> group(in.values, in.weights());
        Best best{{all(1)}, group.error({all(1)})};
        for (const Line& other : {Line{exponent > 0 ? all(0.5f) : all(1)}, Line{exponent < 252 ? all(2) : all(1)}})
            best.consider(other, group.error(other));
        group.encode(best.line, codes);
        for (int i = 0; i < 32; ++i) codes[i] |= negative[i] & 8;
        out.bits(0, 0, exponent + (I32(best.line.scale) >> 23) - 127, 0, 8);
        out.planes<4, 16>(1, codes);
    }
};
