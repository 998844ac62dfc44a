// The loops over float16 and bfloat16, at one LEVEL. They widen and round a block at a time, in registers.

#define BLOCK (VECTOR_BYTES / 2)
#define BLOCK_OF_float16 float16
#define BLOCK_OF_bfloat16 block_bfloat16
#define WIDEN(half, x, wide, count) AT_LEVEL(widen_##half)(x, wide, count)
#define ROUND(half, wide, out, count) AT_LEVEL(round_##half)(wide, out, count)

INLINE TARGET void AT_LEVEL(widen_bfloat16)(const uint16 *x, float32 *wide, intptr_t count) {
    EVERY(i, count) wide[i] = from_bfloat16(x[i]);
}

INLINE TARGET void AT_LEVEL(round_bfloat16)(const float32 *wide, uint16 *out, intptr_t count) {
    EVERY(i, count) out[i] = to_bfloat16(wide[i]);
}

// Compilers do not find the instructions for float16 by themselves.
INLINE TARGET void AT_LEVEL(widen_float16)(const uint16 *x, float32 *wide, intptr_t count) {
    intptr_t done = 0;
#if LEVEL == 1
    for (; done + 8 <= count; done += 8) {
        _mm256_storeu_ps(wide + done, _mm256_cvtph_ps(_mm_loadu_si128((void *)(x + done))));
    }
#elif LEVEL == 2
    for (; done + 16 <= count; done += 16) {
        _mm512_storeu_ps(wide + done, _mm512_cvtph_ps(_mm256_loadu_si256((void *)(x + done))));
    }
#elif defined(__aarch64__)
    for (; done + 4 <= count; done += 4) {
        vst1q_f32(wide + done, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(x + done))));
    }
#endif
    EVERY(i, count - done) wide[done + i] = from_float16(x[done + i]);
}

INLINE TARGET void AT_LEVEL(round_float16)(const float32 *wide, uint16 *out, intptr_t count) {
    intptr_t done = 0;
#if LEVEL == 1
    for (; done + 8 <= count; done += 8) {
        _mm_storeu_si128((void *)(out + done), _mm256_cvtps_ph(_mm256_loadu_ps(wide + done), 0));
    }
#elif LEVEL == 2
    for (; done + 16 <= count; done += 16) {
        _mm256_storeu_si256((void *)(out + done), _mm512_cvtps_ph(_mm512_loadu_ps(wide + done), 0));
    }
#elif defined(__aarch64__)
    for (; done + 4 <= count; done += 4) {
        vst1_u16(out + done, vreinterpret_u16_f16(vcvt_f16_f32(vld1q_f32(wide + done))));
    }
#endif
    EVERY(i, count - done) out[done + i] = to_float16(wide[done + i]);
}

// Within a whole block the order does not matter, and taking the even elements apart from the odd ones
// needs no shuffle.
typedef uint32 __attribute__((aligned(2), may_alias)) AT_LEVEL(TwoHalves);

INLINE TARGET void AT_LEVEL(widen_block_bfloat16)(const uint16 *x, float32 *wide, intptr_t count) {
    EVERY(i, count / 2) {
        const uint32 pair = ((const AT_LEVEL(TwoHalves) *)x)[i];
        wide[i] = float_of(pair << 16), wide[i + count / 2] = float_of(pair & 0xFFFF0000);
    }
}

INLINE TARGET void AT_LEVEL(round_block_bfloat16)(const float32 *wide, uint16 *out, intptr_t count) {
    EVERY(i, count / 2) {
        ((AT_LEVEL(TwoHalves) *)out)[i] =
            rounded_for_bfloat16(wide[i]) >> 16 | (rounded_for_bfloat16(wide[i + count / 2]) & 0xFFFF0000);
    }
}

#define ONE_BLOCK(half, arity, expression, length)                                                             \
    {                                                                                                          \
        if (x_step) WIDEN(half, x + done, first, length);                                                      \
        if (arity == 2 && y_step) WIDEN(half, y + done, second, length);                                       \
        EVERY(i, BLOCK) {                                                                                      \
            __attribute__((unused)) const float32 a = first[i], b = second[i];                                 \
            results[i] = expression;                                                                           \
        }                                                                                                      \
        ROUND(half, results, out + done, length);                                                              \
    }

// An op so quick that passes to widen and round would take most of its time. An argument with a step of 0 is a
// float32.
#define IN_ONE_PASS(name, half, arity, expression)                                                             \
    BROADCASTING_LOOP(one_pass_##name##_##half) {                                                              \
        const intptr_t count = counts[0], x_step = steps[0], y_step = steps[arity - 1];                        \
        const uint16 *x = (uint16 *)arguments[0], *y = (uint16 *)arguments[arity - 1];                         \
        uint16 *out = (uint16 *)arguments[arity];                                                              \
        float32 first[BLOCK], second[BLOCK], results[BLOCK];                                                   \
        const float32 number = !x_step ? *(float32 *)x : !y_step ? *(float32 *)y : 0;                          \
        EVERY(i, BLOCK) first[i] = second[i] = number;                                                         \
        intptr_t done = 0;                                                                                     \
        for (; done + BLOCK <= count; done += BLOCK) ONE_BLOCK(BLOCK_OF_##half, arity, expression, BLOCK)      \
        if (done < count) ONE_BLOCK(half, arity, expression, count - done)                                     \
    }

// As add_rows in folds.h, giving float32.
#define ADD_HALF_ROWS(half)                                                                                    \
    INLINE TARGET void AT_LEVEL(add_strip_##half)(const char *x, intptr_t rows, intptr_t pitch, float32 *out,  \
                                                  intptr_t width) {                                            \
        float32 totals[BLOCK] = {0}, terms[BLOCK] = {0};                                                       \
        for (intptr_t row = 0; row < rows; row++) {                                                            \
            WIDEN(half, (const uint16 *)(x + row * pitch), terms, width);                                      \
            EVERY(i, BLOCK) totals[i] += terms[i];                                                             \
        }                                                                                                      \
        memcpy(out, totals, width * sizeof(float32));                                                          \
    }                                                                                                          \
    LOOP(add_rows_##half) {                                                                                    \
        float32 *out = (float32 *)arguments[1];                                                                \
        const char *x = arguments[0];                                                                          \
        intptr_t left = counts[1];                                                                             \
        for (; left >= BLOCK; left -= BLOCK, x += 2 * BLOCK, out += BLOCK) {                                   \
            AT_LEVEL(add_strip_##half)(x, counts[0], steps[0], out, BLOCK);                                    \
        }                                                                                                      \
        AT_LEVEL(add_strip_##half)(x, counts[0], steps[0], out, left);                                         \
    }
ADD_HALF_ROWS(float16) ADD_HALF_ROWS(bfloat16)

#define HALF_LOOPS(half)                                                                                       \
    LOOP(cast_##half##_float32) { WIDEN(half, (uint16 *)arguments[0], (float32 *)arguments[1], counts[0]); }   \
    LOOP(cast_float32_##half) { ROUND(half, (float32 *)arguments[0], (uint16 *)arguments[1], counts[0]); }     \
    IN_ONE_PASS(add, half, 2, a + b) IN_ONE_PASS(subtract, half, 2, a - b)                                     \
    IN_ONE_PASS(multiply, half, 2, a * b) IN_ONE_PASS(divide, half, 2, a / b)                                  \
    IN_ONE_PASS(square, half, 1, a * a) IN_ONE_PASS(relu, half, 1, a <= 0 ? 0 : a)                             \
    IN_ONE_PASS(maximum, half, 2, LARGER(a, b)) IN_ONE_PASS(minimum, half, 2, SMALLER(a, b))                   \
    IN_ONE_PASS(copysign, half, 2, copysign(a, b)) IN_ONE_PASS(reciprocal, half, 1, 1 / a)                     \
    IN_ONE_PASS(sqrt, half, 1, sqrt(a)) IN_ONE_PASS(rint, half, 1, rint(a))                                    \
    IN_ONE_PASS(floor, half, 1, floor(a)) IN_ONE_PASS(ceil, half, 1, ceil(a))                                  \
    IN_ONE_PASS(trunc, half, 1, trunc(a))                                                                      \
    UNARY(one_pass_negative_##half, uint16, uint16, a ^ 0x8000)                                                \
    UNARY(one_pass_absolute_##half, uint16, uint16, a & 0x7FFF)
HALF_LOOPS(float16) HALF_LOOPS(bfloat16)
