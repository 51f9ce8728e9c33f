// Activations and other functions of one value. backends/reference.py has their plain definitions.
#pragma once

INLINE F32 magnitude(F32 x) { return F32(U32(x) & 0x7fffffff); }
INLINE F32 clamp(F32 x, float limit) { return smaller(larger(x, splat(-limit)), splat(limit)); }
INLINE F32 times_sigmoid(F32 x, F32 of) { return x / (1.f + exp(-of)); }

template <int Count>
INLINE F32 polynomial(F32 x, const float (&highest_first)[Count]) {
    F32 sum = splat(highest_first[0]);
    UNROLL for (int i = 1; i < Count; ++i) sum = fma(sum, x, splat(highest_first[i]));
    return sum;
}

// x Φ(x), by Abramowitz and Stegun's formula 7.1.26, which gives erf to 1.5e-7.
INLINE F32 exact_gelu(F32 x) {
    const F32 z = magnitude(x) * 0.707106781f, t = 1.f / fma(z, splat(0.3275911f), splat(1.f));
    const F32 series = polynomial(t, {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f});
    const F32 tail = 0.5f * t * series * exp(-z * z);
    return x * (x < 0.f ? tail : 1.f - tail);
}

// max(x, 0) + log(1 + u) with u = exp(-|x|), and that logarithm is 2 artanh(u / (2 + u)).
INLINE F32 softplus(F32 x) {
    const F32 u = exp(-magnitude(x)), s = u / (2.f + u);
    const F32 series = polynomial(s * s, {2.f / 13, 2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f});
    return fma(s, series, larger(x, F32{}));
}

INLINE F32 tanh(F32 x) {
    // Near zero the quotient would lose digits, which a large cap then magnifies.
    const F32 near = x * polynomial(x * x, {62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1.f});
    return magnitude(x) < 0.25f ? near : 1.f - 2.f / (exp(x + x) + 1.f);
}

INLINE F32 signed_root(F32 x) {
    F32 root = larger(magnitude(x), splat(1e-6f));
    for (int lane = 0; lane < kLanes; ++lane) root[lane] = __builtin_sqrtf(root[lane]);
    return x > 0.f ? root : x < 0.f ? -root : x;
}

INLINE F32 evaluate(Function f, F32 x) {
    switch (f.curve) {
        case Curve::kIdentity:
            break;
        case Curve::kSilu:
            return times_sigmoid(x, x);
        case Curve::kGelu:
            return times_sigmoid(x, x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
        case Curve::kExactGelu:
            return exact_gelu(x);
        case Curve::kClampedSilu:
            x = smaller(x, splat(f.parameter));
            return times_sigmoid(x, 1.702f * x);
        case Curve::kRelu:
            return larger(x, F32{});
        case Curve::kSigmoid:
            return times_sigmoid(splat(1.f), x);
        case Curve::kSoftplus:
            return softplus(x);
        case Curve::kSignedRoot:
            return signed_root(x);
        case Curve::kSoftCap:
            return tanh(x * (1 / f.parameter)) * f.parameter;
        case Curve::kClamp:
            return clamp(x, f.parameter);
        case Curve::kScale:
            return x * f.parameter;
        case Curve::kAtLeast:
            return x < f.parameter ? splat(f.parameter) : x;
        case Curve::kAtMost:
            return x > f.parameter ? splat(f.parameter) : x;
    }
    return x;
}

INLINE F32 gated(Function f, F32 gate, F32 up) {
    return evaluate(f, gate) * (f.curve == Curve::kClampedSilu ? clamp(up, f.parameter) + 1.f : up);
}
