// What every program begins with. `device.py` defines the tuning and the numbers of the functions.

#pragma OPENCL FP_CONTRACT OFF  // the bits must not depend on which kernel a formula was compiled into

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define GROUP_OF(x, y) __attribute__((reqd_work_group_size(x, y, 1)))
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("unroll")

#define floatN JOIN(float, LANES)
#define uintN JOIN(uint, LANES)

// A step's upload is a Row for each token, and then the numbers that these point to. `steps.py` explains the fields.
typedef struct {
    int token, position[3], cell, origin, pages, sees, before, left, output, floats[3];
} Row;

// Rows of floats are padded with zeros, which nothing writes over.
INLINE size_t row_at(size_t row, int width) { return row * ((width + 31) & ~31); }

INLINE float sigmoid(float x) { return 1 / (1 + exp(-x)); }

INLINE float apply(int function, float parameter, float x) {
    switch (function) {
        case SILU: return x * sigmoid(x);
        case GELU: return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x));
        case EXACT_GELU: return 0.5f * x * (1 + erf(x * M_SQRT1_2_F));
        case RELU: return x < 0 ? 0 : x;
        case SIGMOID: return sigmoid(x);
        case SOFT_CAP: return parameter * tanh(x / parameter);
        case CLAMP: return x < -parameter ? -parameter : x > parameter ? parameter : x;
        case SCALE: return x * parameter;
        default: return x;
    }
}

// How a value is finished: function(value), which is then added to the operand's, if there is one, or multiplies it.
#define ENDING int function, float parameter, global const float *operand, int multiplies, global float *out, int width
#define ending function, parameter, operand, multiplies, out, width

INLINE void finish(float value, size_t row, int column, ENDING) {
    const size_t at = row_at(row, width) + column;
    value = apply(function, parameter, value);
    out[at] = !operand ? value : multiplies ? value * operand[at] : value + operand[at];
}
