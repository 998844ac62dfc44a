// The loops that are compiled once for each LEVEL, with its TARGET and VECTOR_BYTES.

// A NaN wins, as in NumPy's maximum and minimum.
#define LARGER(x, y) (((x) > (y)) | ((x) != (x)) ? (x) : (y))
#define SMALLER(x, y) (((x) < (y)) | ((x) != (x)) ? (x) : (y))

#include "casts.h"
#include "half_loops.h"

ELEMENTWISE(where_8, 3, uint8, uint8, uint8, uint8, a ? b : c)
ELEMENTWISE(where_16, 3, uint8, uint16, uint16, uint16, a ? b : c)
ELEMENTWISE(where_32, 3, uint8, uint32, uint32, uint32, a ? b : c)
ELEMENTWISE(where_64, 3, uint8, uint64, uint64, uint64, a ? b : c)

#define ORDERED_LOOPS(T)                                                                                       \
    UNARY(JOIN(relu, T), T, T, a <= 0 ? 0 : a)                                                                 \
    BROADCASTING(JOIN(maximum, T), T, LARGER(a, b))                                                            \
    BROADCASTING(JOIN(minimum, T), T, SMALLER(a, b))
// Both limits of this clip are numbers. Floats have a chain for it.
#define INTEGER_LOOPS(T)                                                                                       \
    ORDERED_LOOPS(T)                                                                                           \
    UNARY(is_negative_##T, T, uint8, a < 0)                                                                    \
    BROADCASTING_LOOP(clip_##T) {                                                                              \
        const T *x = (T *)arguments[0], low = *(T *)arguments[1], high = *(T *)arguments[2];                   \
        T *out = (T *)arguments[3];                                                                            \
        const intptr_t count = counts[0];                                                                      \
        EVERY(i, count) { const T raised = LARGER(x[i], low); out[i] = SMALLER(raised, high); }                \
    }
UNARY(is_negative_bool, uint8, uint8, 0)
INTEGER_LOOPS(int8) INTEGER_LOOPS(int16) INTEGER_LOOPS(int32) INTEGER_LOOPS(int64)
INTEGER_LOOPS(uint8) INTEGER_LOOPS(uint16) INTEGER_LOOPS(uint32) INTEGER_LOOPS(uint64)

// No processor divides vectors of integers, but a float that holds them rounds no quotient up to a whole number.
#define REMAINDER(T, F) BINARY(remainder_##T, T, (T)(b == 0 ? 0 : a - floor((F)a / (F)b) * b))
#if HAS_FLOOR_AND_FMA
REMAINDER(int8, float32) REMAINDER(int16, float32) REMAINDER(int32, float64)
REMAINDER(uint8, float32) REMAINDER(uint16, float32) REMAINDER(uint32, float64)
#endif

// AVX2 cannot shift narrow lanes each by its own count, so there is a step for each bit of the count.
#define SHIFT(name, T, operator, beyond)                                                                       \
    BROADCASTING(name, T, ({                                                                                   \
        T x = b & 1 ? (T)(a operator 1) : a;                                                                   \
        x = b & 2 ? (T)(x operator 2) : x, x = b & 4 ? (T)(x operator 4) : x;                                  \
        x = sizeof(T) == 2 && b & 8 ? (T)(x operator 8) : x;                                                   \
        b & (T)-(8 * sizeof(T)) ? (T)(beyond) : x;                                                             \
    }))
// C may not shift a negative number to the left.
#define SHIFTS(T, U) SHIFT(left_shift_##T, U, <<, 0) SHIFT(right_shift_##T, T, >>, -(a < 0))
SHIFTS(int8, uint8) SHIFTS(uint8, uint8) SHIFTS(int16, uint16) SHIFTS(uint16, uint16)

// With one exponent for all, each of its bits is a pass over a piece. U is unsigned, and W no narrower than int.
#define POWER(T, U, W, general)                                                                                \
    BROADCASTING_LOOP(power_##T) {                                                                             \
        const T *x = (T *)arguments[0], *y = (T *)arguments[1];                                                \
        U *out = (U *)arguments[2], bases[1024];                                                               \
        const intptr_t count = counts[0], x_step = !!steps[0], y_step = !!steps[1];                            \
        const int64 exponent = *y;                                                                             \
        if (y_step || !x_step || exponent < 1) {                                                               \
            for (intptr_t i = 0; i < count; i++) out[i] = general(x[i * x_step], y[i * y_step]);               \
        } else if (exponent == 2) {                                                                            \
            EVERY(i, count) out[i] = (W)x[i] * (W)x[i];                                                        \
        } else {                                                                                               \
            for (intptr_t left = count; left > 0; left -= 1024, x += 1024, out += 1024) {                      \
                const intptr_t length = left < 1024 ? left : 1024;                                             \
                EVERY(i, length) out[i] = bases[i] = x[i];                                                     \
                for (int bit = 62 - __builtin_clzll(exponent); bit >= 0; bit--) {                              \
                    if (exponent >> bit & 1) {                                                                 \
                        EVERY(i, length) out[i] = (W)out[i] * out[i] * bases[i];                               \
                    } else {                                                                                   \
                        EVERY(i, length) out[i] = (W)out[i] * out[i];                                          \
                    }                                                                                          \
                }                                                                                              \
            }                                                                                                  \
        }                                                                                                      \
    }
#define POWERS(bits, W)                                                                                        \
    POWER(int##bits, uint##bits, W, signed_power) POWER(uint##bits, uint##bits, W, unsigned_power)
POWERS(8, uint32) POWERS(16, uint32) POWERS(32, uint32) POWERS(64, uint64)

#undef REAL_BITS
#define REAL_BITS 32
#include "real_loops.h"
#include "chains.h"
#include "folds.h"
#undef REAL_BITS
#define REAL_BITS 64
#include "real_loops.h"
#include "chains.h"
#include "folds.h"

// Several totals, so that no step waits for the one before.
#define INTEGER_FOLDS(name, operator, identity)                                                                \
    INLINE TARGET uint64 AT_LEVEL(integer_##name)(const uint64 *x, intptr_t count) {                           \
        uint64 totals[4] = {identity, identity, identity, identity};                                           \
        const intptr_t quarter = count / 4 & -LANES(uint64);                                                   \
        for (intptr_t i = 0; i < quarter; i++) {                                                               \
            UNROLLED for (int k = 0; k < 4; k++) totals[k] = totals[k] operator x[k * quarter + i];            \
        }                                                                                                      \
        for (intptr_t i = 4 * quarter; i < count; i++) totals[0] = totals[0] operator x[i];                    \
        return totals[0] operator totals[1] operator totals[2] operator totals[3];                             \
    }                                                                                                          \
    FOLD(fold_##name##_int64, uint64, AT_LEVEL(integer_##name)(x, count))                                      \
    FOLD(fold_##name##_uint64, uint64, AT_LEVEL(integer_##name)(x, count))
INTEGER_FOLDS(add, +, 0) INTEGER_FOLDS(multiply, *, 1)

#undef LEVEL
#undef TARGET
#undef VECTOR_BYTES
