// The loops that wider vectors would not speed up.

INLINE uint64 unsigned_power(uint64 factor, uint64 exponent) {
    uint64 result = 1;
    for (; exponent; exponent >>= 1, factor *= factor) {
        if (exponent & 1) result *= factor;
    }
    return result;
}

// A negative exponent, which NumPy refuses, gives the truncated result.
INLINE uint64 signed_power(int64 base, int64 exponent) {
    if (exponent < 0) return base != 1 && base != -1 ? 0 : exponent & 1 ? base : 1;
    return unsigned_power(base, exponent);
}

// A power of re + im i, whose square is a + b i. Fused multiplies would make its last bits depend on its place.
#define FROM_SQUARE(T, real_part, imaginary_part)                                                              \
    {                                                                                                          \
        const T *x = (T *)arguments[0];                                                                        \
        T *out = (T *)arguments[2];                                                                            \
        const intptr_t count = counts[0];                                                                      \
        EVERY(i, count) {                                                                                      \
            const T re = x[2 * i], im = x[2 * i + 1], a = re * re - im * im, b = 2 * (re * im);                \
            out[2 * i] = real_part, out[2 * i + 1] = imaginary_part;                                           \
        }                                                                                                      \
    }

// NumPy's log1p adds 1 first, which loses a small argument, and its expm1 is NaN for some infinite ones.
#define COMPLEX_LOOPS(C, T)                                                                                    \
    INLINE C expm1_of_##C(T x, T y) {                                                                          \
        if (!(fabs(x) < 1)) return exp(__builtin_complex(x, y)) - 1;                                           \
        return __builtin_complex(expm1(x) * cos(y) - 2 * sin(y / 2) * sin(y / 2), exp(x) * sin(y));            \
    }                                                                                                          \
    INLINE C log1p_of_##C(T x, T y) {                                                                          \
        const T size = x * x + y * y < 0.25f ? log1p(x * (2 + x) + y * y) / 2 : log(hypot(1 + x, y));          \
        return __builtin_complex(size, atan2(y, 1 + x));                                                       \
    }                                                                                                          \
    BROADCASTING_LOOP(power_##C) {                                                                             \
        const C exponent = steps[1] ? 0 : *(C *)arguments[1];                                                  \
        if (exponent == 2) FROM_SQUARE(T, a, b)                                                                \
        else if (exponent == 3) FROM_SQUARE(T, re * a - im * b, re * b + im * a)                               \
        else CALL_NUMPY(arguments, counts);                                                                    \
    }                                                                                                          \
    UNARY(expm1_##C, C, C, expm1_of_##C(creal(a), cimag(a)))                                                   \
    UNARY(log1p_##C, C, C, log1p_of_##C(creal(a), cimag(a)))
COMPLEX_LOOPS(complex64, float) COMPLEX_LOOPS(complex128, double)

BINARY(nextafter_bfloat16, uint16, next_half(a, b, from_bfloat16(a), from_bfloat16(b)))

// The float8 types go through a table, which is the loop's data.
UNARY(from_float8, uint8, float32, ((const float32 *)data)[a])
UNARY(to_float8, float32, uint8, ((const uint8 *)data)[to_odd_bfloat16(a)])

typedef struct {
    uint64 first, second;
} Pair;
ELEMENTWISE(where_128, 3, uint8, Pair, Pair, Pair, a ? b : c)

// One element of each row: the arguments are the tile, an int64 for each row, and the result, which is NaN
// where that is no index. The counts are the rows' length and number, and the steps are the tile's along a
// row and between rows, and the indices'.
#define PICK(T)                                                                                                \
    LOOP(pick_##T) {                                                                                           \
        for (intptr_t row = 0; row < counts[1]; row++) {                                                       \
            const int64 index = *(int64 *)(arguments[1] + row * steps[2]);                                     \
            const char *start = arguments[0] + row * steps[1];                                                 \
            ((T *)arguments[2])[row] = index >= 0 && index < counts[0] ? *(T *)(start + index * steps[0]) : NAN; \
        }                                                                                                      \
    }
PICK(float32) PICK(float64)
