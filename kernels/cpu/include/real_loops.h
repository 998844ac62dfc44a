// The loops over one REAL, at one LEVEL.

#include "real_type.h"

#define REAL_UNARY(name, expression) UNARY(FOR_REAL(name), REAL, REAL, expression)
#define REAL_BINARY(name, expression) BINARY(FOR_REAL(name), REAL, expression)

ORDERED_LOOPS(REAL)
// Fused functions spend their time in these four, and NumPy's stop at AVX2.
BROADCASTING(FOR_REAL(add), REAL, a + b)
BROADCASTING(FOR_REAL(subtract), REAL, a - b)
BROADCASTING(FOR_REAL(multiply), REAL, a * b)
BROADCASTING(FOR_REAL(divide), REAL, a / b)
REAL_UNARY(reciprocal, 1 / a)
REAL_UNARY(sqrt, sqrt(a))
REAL_UNARY(rsqrt, 1 / sqrt(a))
REAL_UNARY(sign, a > 0 ? 1 : a < 0 ? -1 : a == 0 ? 0 : a)
REAL_BINARY(copysign, copysign(a, b))
REAL_BINARY(nextafter, (a != a) | (b != b) ? a + b : a == b ? b : a == 0 ? copysign(AS_REAL(1), b)
                       : AS_REAL(AS_WORD(a) + ((a < b) == (a > 0) ? 1 : -1)))
REAL_UNARY(exp, FOR_REAL(exp)(a))
REAL_UNARY(sigmoid, 1 / (1 + FOR_REAL(exp)(-a)))
REAL_UNARY(erf, FOR_REAL(erf)(a))
REAL_UNARY(normal_cdf, FOR_REAL(normal_cdf)(a))
REAL_UNARY(gelu, a * FOR_REAL(normal_cdf)(a))
REAL_BINARY(hypot, FOR_REAL(hypot)(a, b))
REAL_BINARY(logaddexp, FOR_REAL(logaddexp)(a, b))
REAL_UNARY(log10, FOR_REAL(log10)(a))
REAL_UNARY(expm1, FOR_REAL(expm1)(a))
REAL_UNARY(cosh, FOR_REAL(cosh)(a))
REAL_UNARY(log, FOR_REAL(log_plus)(a, 0))
REAL_UNARY(log2, FOR_REAL(log2)(a))
REAL_UNARY(log1p, FOR_REAL(log1p)(a))
REAL_UNARY(arctanh, FOR_REAL(atanh)(a))

#if LEVEL < 2  // NumPy's loops for these are as fast with AVX-512, and not vectorised without
REAL_UNARY(sinh, FOR_REAL(sinh)(a))
#if REAL_BITS == 64
REAL_UNARY(tanh, FOR_REAL(tanh)(a))
#endif
REAL_UNARY(arcsinh, FOR_REAL(asinh)(a))
REAL_UNARY(arccosh, FOR_REAL(acosh)(a))
REAL_BINARY(arctan2, FOR_REAL(atan2)(a, b))
REAL_UNARY(arctan, FOR_REAL(atan2)(a, 1))
REAL_UNARY(arcsin, FOR_REAL(atan2)(a, sqrt((1 - a) * (1 + a))))
REAL_UNARY(arccos, FOR_REAL(atan2)(sqrt((1 - a) * (1 + a)), a))
#endif

// The rest leave unusual arguments to NumPy's loop, but not their neighbours, whose last bits would change.
#if HAS_FLOOR_AND_FMA
#define IF_ALL(name, arity, is_usual, expression)                                                              \
    LOOP(FOR_REAL(name)) {                                                                                     \
        const REAL *x = (REAL *)arguments[0];                                                                  \
        __attribute__((unused)) const REAL *y = (REAL *)arguments[arity - 1];                                  \
        REAL *out = (REAL *)arguments[arity];                                                                  \
        const intptr_t count = counts[0];                                                                      \
        SIGNED_WORD all = 1;                                                                                   \
        for (intptr_t i = 0; i < count; i++) all &= is_usual;                                                  \
        if (all) {                                                                                             \
            EVERY(i, count) out[i] = expression;                                                               \
            return;                                                                                            \
        }                                                                                                      \
        for (intptr_t left = count; left > 0; left -= 512, x += 512, y += 512, out += 512) {                   \
            const intptr_t length = left < 512 ? left : 512;                                                   \
            REAL numpys[512];                                                                                  \
            char *piece[] = {(char *)x, arity == 2 ? (char *)y : (char *)numpys, (char *)numpys};              \
            CALL_NUMPY(piece, &length);                                                                        \
            EVERY(i, length) {                                                                                 \
                const REAL ours = expression, theirs = numpys[i];                                              \
                out[i] = is_usual ? ours : theirs;                                                             \
            }                                                                                                  \
        }                                                                                                      \
    }
IF_ALL(floor_divide, 2, FOR_REAL(divides_exactly)(x[i], y[i]), FOR_REAL(floor_divide)(x[i], y[i]))
IF_ALL(remainder, 2, FOR_REAL(divides_exactly)(x[i], y[i]), FOR_REAL(remainder)(x[i], y[i]))
#if REAL_BITS == 64 || LEVEL < 2
IF_ALL(sin, 1, FOR_REAL(is_moderate)(x[i]), FOR_REAL(sine)(x[i], 0))
IF_ALL(cos, 1, FOR_REAL(is_moderate)(x[i]), FOR_REAL(sine)(x[i], 1))
#endif
#if LEVEL < 2
IF_ALL(tan, 1, FOR_REAL(is_moderate)(x[i]), FOR_REAL(sine)(x[i], 0) / FOR_REAL(sine)(x[i], 1))
#endif
#endif

BROADCASTING_LOOP(FOR_REAL(power)) {
    const REAL *x = (REAL *)arguments[0], exponent = *(REAL *)arguments[1];
    REAL *out = (REAL *)arguments[2];
    const intptr_t count = counts[0];
    if (!steps[1] && fabs(exponent) == K(0.5)) {  // unlike a root, it is never -0, and not NaN for -infinity
        EVERY(i, count) out[i] = x[i] == -K(INFINITY) ? K(INFINITY) : sqrt(x[i] + 0);
        if (exponent < 0) EVERY(i, count) out[i] = 1 / out[i];
    } else if (steps[1] || !(exponent == floor(exponent) && fabs(exponent) < 1000)) {
        CALL_NUMPY(arguments, counts);
    } else if (exponent == 1) {
        memmove(out, x, count * sizeof(REAL));
    } else if (exponent == -1) {
        EVERY(i, count) out[i] = 1 / x[i];
    } else if (exponent == 2) {
        EVERY(i, count) out[i] = x[i] * x[i];
    } else if (exponent == 3) {
        EVERY(i, count) out[i] = x[i] * x[i] * x[i];
    } else {  // NumPy is a hundred times slower on a negative base
        enum { PIECE = 512 };
        REAL sizes[PIECE];
        const WORD odd_sign = (WORD)(int)exponent << (REAL_BITS - 1);
        for (intptr_t start = 0; start < count; start += PIECE) {
            const intptr_t length = count - start < PIECE ? count - start : PIECE;
            EVERY(i, length) sizes[i] = fabs(x[start + i]);
            CALL_NUMPY(((char *[]){(char *)sizes, arguments[1], (char *)sizes}), &length);
            EVERY(i, length) out[start + i] = AS_REAL(AS_WORD(sizes[i]) | (AS_WORD(x[start + i]) & odd_sign));
        }
    }
}

EACH(JOIN(negative, COMPLEX), REAL, REAL, (out[2 * i] = -x[2 * i], out[2 * i + 1] = -x[2 * i + 1]))
// Smith's method, as in NumPy: the smaller part is divided by the larger, so no square overflows.
EACH(JOIN(reciprocal, COMPLEX), REAL, REAL, ({
    const REAL re = x[2 * i], im = x[2 * i + 1];
    const REAL large = fabs(im) <= fabs(re) ? re : im, small = fabs(im) <= fabs(re) ? im : re;
    const REAL ratio = small / large, divisor = large + small * ratio;
    out[2 * i] = (re == 0) & (im == 0) ? INFINITY : (fabs(im) <= fabs(re) ? 1 : ratio) / divisor;
    out[2 * i + 1] = -(fabs(im) <= fabs(re) ? ratio : 1) / divisor;
}))

// One half of each pair, such as a complex number.
EACH(JOIN(first, REAL_BITS), WORD, WORD, out[i] = x[2 * i])
EACH(JOIN(second, REAL_BITS), WORD, WORD, out[i] = x[2 * i + 1])
