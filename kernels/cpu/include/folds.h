// Reductions of a tile of one REAL, at one LEVEL.

// A fold makes one value of each row of a tile. The counts are the rows' length and number, and the steps
// are those along a row and between rows.
#define FOLD(name, T, expression)                                                                              \
    LOOP(name) {                                                                                               \
        for (intptr_t row = 0, count = counts[0]; row < counts[1]; row++) {                                    \
            const T *x = (T *)(arguments[0] + row * steps[1]);                                                 \
            ((T *)arguments[1])[row] = expression;                                                             \
        }                                                                                                      \
    }

// Pairwise, down to pieces in which no lane takes more than 32 terms in a row.
// TERM(T, at) reads one term, or a vector of them, from `x` and perhaps `y`.
#define PAIRWISE_ROW(name, T, operator, identity, TERM)                                                        \
    static TARGET T AT_LEVEL(JOIN(name, row))(const T *x, const T *y, intptr_t count) {                        \
        VECTOR_OF(REAL);                                                                                       \
        if (count > 128 * LANES(T)) {                                                                          \
            const intptr_t half = count / 2 & -(4 * LANES(T));                                                 \
            const T first = AT_LEVEL(JOIN(name, row))(x, y, half);                                             \
            return first operator AT_LEVEL(JOIN(name, row))(x + half, y + half, count - half);                 \
        }                                                                                                      \
        Vector a = (Vector){0} + identity, b = a, c = a, d = a;                                                \
        for (; count >= 4 * LANES(T); x += 4 * LANES(T), y += 4 * LANES(T), count -= 4 * LANES(T)) {           \
            a = a operator TERM(Vector, 0), b = b operator TERM(Vector, 1);                                    \
            c = c operator TERM(Vector, 2), d = d operator TERM(Vector, 3);                                    \
        }                                                                                                      \
        for (; count >= LANES(T); x += LANES(T), y += LANES(T), count -= LANES(T)) {                           \
            a = a operator TERM(Vector, 0);                                                                    \
        }                                                                                                      \
        a = (a operator b) operator (c operator d);                                                            \
        T lanes[LANES(T)], rest = identity;                                                                    \
        memcpy(lanes, &a, sizeof a);                                                                           \
        UNROLLED for (int lane = LANES(T) - 1, gap = LANES(T) / 2; lane > 0; lane--) {                         \
            gap = lane < gap ? gap / 2 : gap;                                                                  \
            lanes[lane - gap] = lanes[lane - gap] operator lanes[lane];                                        \
        }                                                                                                      \
        for (intptr_t i = 0; i < count; i++) rest = rest operator TERM(T, i);                                  \
        return lanes[0] operator rest;                                                                         \
    }
#define ELEMENT(T, at) ((const T *)x)[at]
#define PAIRWISE(name, T, operator, identity)                                                                  \
    PAIRWISE_ROW(name, T, operator, identity, ELEMENT)                                                         \
    FOLD(name, T, AT_LEVEL(JOIN(name, row))(x, x, count))
PAIRWISE(FOR_REAL(fold_add), REAL, +, 0)
PAIRWISE(FOR_REAL(fold_multiply), REAL, *, 1)
PAIRWISE(JOIN(fold_add, COMPLEX), COMPLEX, +, 0)

// Each lane has its own product, with the two parts in separate vectors.
INLINE TARGET COMPLEX AT_LEVEL(JOIN(product, COMPLEX))(const REAL *x, intptr_t count) {
    enum { WIDTH = 4 * LANES(REAL) };
    REAL re[WIDTH], im[WIDTH], a = 1, b = 0;
#define TIMES(a, b, c, d) ({ const REAL real = a * c - b * d; b = a * d + b * c, a = real; })
    if (count >= 2 * WIDTH) {
        EVERY(i, WIDTH) re[i] = 1, im[i] = 0;
        for (; count >= WIDTH; count -= WIDTH, x += 2 * WIDTH) {
            EVERY(i, WIDTH) TIMES(re[i], im[i], x[2 * i], x[2 * i + 1]);
        }
        UNROLLED for (int half = WIDTH / 2; half; half /= 2) {
            EVERY(i, half) TIMES(re[i], im[i], re[i + half], im[i + half]);
        }
        a = re[0], b = im[0];
    }
    for (; count; count--, x += 2) TIMES(a, b, x[0], x[1]);
    return __builtin_complex(a, b);
}
FOLD(JOIN(fold_multiply, COMPLEX), COMPLEX, AT_LEVEL(JOIN(product, COMPLEX))((const REAL *)x, count))

// Keeps a product from being fused with a sum, which would round otherwise than the two ops do.
#if defined(__x86_64__)
#define ROUNDED(value) __asm__("" : "+v"(value))
#elif defined(__aarch64__)
#define ROUNDED(value) __asm__("" : "+w"(value))
#else
#define ROUNDED(value) __asm__("" : "+m"(value))
#endif

// A sum of products. The third step is that between the rows of the second factor.
#define PRODUCT(T, at) ({ T t = ELEMENT(T, at) * ((const T *)y)[at]; ROUNDED(t); t; })
PAIRWISE_ROW(FOR_REAL(dot), REAL, +, 0, PRODUCT)
LOOP(FOR_REAL(dot)) {
    for (intptr_t row = 0; row < counts[1]; row++) {
        const REAL *x = (REAL *)(arguments[0] + row * steps[1]), *y = (REAL *)(arguments[1] + row * steps[2]);
        ((REAL *)arguments[2])[row] = AT_LEVEL(JOIN(FOR_REAL(dot), row))(x, y, counts[0]);
    }
}

// The sum of each column, where counts[0] rows of counts[1] elements lie steps[0] apart.
LOOP(FOR_REAL(add_rows)) {
    REAL *out = (REAL *)arguments[1];
    const intptr_t width = counts[1], pitch = steps[0] / (intptr_t)sizeof(REAL);
    intptr_t row = 0;
    EVERY(i, width) out[i] = 0;
    for (; row + 4 <= counts[0]; row += 4) {
        const REAL *x = (REAL *)arguments[0] + row * pitch;
        EVERY(i, width) out[i] += (x[i] + x[i + pitch]) + (x[i + 2 * pitch] + x[i + 3 * pitch]);
    }
    for (; row < counts[0]; row++) {
        EVERY(i, width) out[i] += ((REAL *)arguments[0])[row * pitch + i];
    }
}

// Compilers vectorise the maximum of integers, but not that of floats.
INLINE TARGET REAL AT_LEVEL(FOR_REAL(extreme))(const REAL *x, intptr_t count, int largest) {
    SIGNED_WORD high = FOR_REAL(rank)(AS_WORD(x[0])), low = high;
    for (intptr_t i = 0; i < count; i++) {
        const SIGNED_WORD rank = FOR_REAL(rank)(AS_WORD(x[i]));
        high = rank > high ? rank : high;
        low = rank < low ? rank : low;
    }
    const REAL most = AS_REAL(FOR_REAL(rank)(high)), least = AS_REAL(FOR_REAL(rank)(low));
    return most != most || (largest && least == least) ? most : least;
}
FOLD(FOR_REAL(fold_maximum), REAL, AT_LEVEL(FOR_REAL(extreme))(x, count, 1))
FOLD(FOR_REAL(fold_minimum), REAL, AT_LEVEL(FOR_REAL(extreme))(x, count, 0))
