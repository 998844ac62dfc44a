// Many quick ops in one pass, over one REAL at one LEVEL. A block of elements is held in registers, and each link of
// the chain loads it, stores it, or combines it with an operand. `chains.py` makes the links.

#define OPERAND_OF(link) (REAL *)((link)->start + (offset & (link)->moves))
#define NEXT_LINK x = OPERAND_OF(link + 1); goto *codes[(++link)->code];
#define HELD(statement) UNROLLED for (int k = 0; k < VECTORS; k++) { statement; }
#define SPREAD(x) (*(x) - (Vector){0})
#define READ(x) ({ Vector read; if (WIDTH == 1) read = SPREAD(x + at[k]); else read = *(Vector *)(x + at[k]); read; })
#define COMBINING(code, expression)                                                                            \
    code: HELD(const Vector b = READ(x); held[k] = (Vector)(expression)) NEXT_LINK                             \
    code##_NUMBER: { const Vector b = SPREAD(x); HELD(held[k] = (Vector)(expression)) } NEXT_LINK
#define CHOSEN(condition, x, y) (((Mask)(condition) & (Mask)(x)) | (~(Mask)(condition) & (Mask)(y)))
#define EXTREME(x, beats, y) CHOSEN((x beats y) | (x != x), x, y)  // as LARGER and SMALLER
#define EITHER(code) &&code, &&code##_NUMBER

// One block, of so many vectors with `width` lanes in use. Where `count` is too little for them, the last ones
// overlap, which is safe as one link ends before the next starts. The codes are as in chains.py.
#define FOLLOW(name, vectors, width, count)                                                                    \
    static TARGET void AT_LEVEL(FOR_REAL(name))(const Link *link, intptr_t offset, intptr_t taken) {           \
        static void *const codes[] = {                                                                         \
            &&END, &&FETCH, &&STORE, &&WHERE, &&NEGATE, &&SQRT, EITHER(LOAD), EITHER(ADD), EITHER(MULTIPLY),   \
            EITHER(SUBTRACT), EITHER(SUBTRACT_FROM), EITHER(DIVIDE), EITHER(DIVIDE_INTO),                      \
            EITHER(LESS), EITHER(GREATER), EITHER(LESS_EQUAL), EITHER(GREATER_EQUAL),                          \
            EITHER(MAXIMUM), EITHER(MAXIMUM_FLIPPED), EITHER(MINIMUM), EITHER(MINIMUM_FLIPPED)};               \
        enum { VECTORS = vectors, WIDTH = width };                                                             \
        VECTOR_OF(REAL);                                                                                       \
        typedef WORD Mask __attribute__((vector_size(VECTOR_BYTES)));                                          \
        Vector held[VECTORS];                                                                                  \
        intptr_t at[VECTORS];                                                                                  \
        HELD(held[k] = (Vector){0}; at[k] = (k + 1) * WIDTH <= count ? k * WIDTH : count - WIDTH)              \
        REAL *x = OPERAND_OF(link), *y, lanes[LANES(REAL)];                                                    \
        goto *codes[link->code];                                                                               \
        COMBINING(LOAD, b) COMBINING(ADD, held[k] + b) COMBINING(MULTIPLY, held[k] * b)                        \
        COMBINING(SUBTRACT, held[k] - b) COMBINING(SUBTRACT_FROM, b - held[k])                                 \
        COMBINING(DIVIDE, held[k] / b) COMBINING(DIVIDE_INTO, b / held[k])                                     \
        COMBINING(LESS, held[k] < b) COMBINING(LESS_EQUAL, held[k] <= b)                                       \
        COMBINING(GREATER, held[k] > b) COMBINING(GREATER_EQUAL, held[k] >= b)                                 \
        COMBINING(MAXIMUM, EXTREME(held[k], >, b)) COMBINING(MAXIMUM_FLIPPED, EXTREME(b, >, held[k]))          \
        COMBINING(MINIMUM, EXTREME(held[k], <, b)) COMBINING(MINIMUM_FLIPPED, EXTREME(b, <, held[k]))          \
    WHERE: /* after a comparison; the next link has the other choice */                                        \
        link++, y = OPERAND_OF(link);                                                                          \
        HELD(held[k] = (Vector)CHOSEN(held[k], READ(x), READ(y))) NEXT_LINK                                    \
    NEGATE: HELD(held[k] = -held[k]) NEXT_LINK                                                                 \
    SQRT: HELD(*(Vector *)lanes = held[k]; EVERY(i, LANES(REAL)) lanes[i] = sqrt(lanes[i]);                    \
               held[k] = *(Vector *)lanes) NEXT_LINK                                                           \
    STORE: HELD(if (WIDTH == 1) x[at[k]] = held[k][0]; else *(Vector *)(x + at[k]) = held[k]) NEXT_LINK        \
    FETCH: HELD(__builtin_prefetch(x + at[k], 0, 3)) NEXT_LINK                                                 \
    END:;                                                                                                      \
    }
#define MOST_VECTORS (LEVEL == 2 ? 16 : 8)  // half of the registers
FOLLOW(follow_most, MOST_VECTORS, LANES(REAL), VECTORS * WIDTH)
FOLLOW(follow_four, 4, LANES(REAL), taken)
FOLLOW(follow_few, 4, 1, taken)

// The one argument is the links. The counts are the rows' length and number.
LOOP(FOR_REAL(chain)) {
    enum { ONE = LANES(REAL), FOUR = 4 * ONE, MOST = MOST_VECTORS * ONE };
    Link *links = (Link *)arguments[0];
    for (intptr_t row = 0, count = counts[0]; row < counts[1]; row++) {
        for (Link *link = links; row && link->code; link++) link->start += link->pitch;
        for (intptr_t offset = 0, left = count, taken; left; left -= taken, offset += taken * sizeof(REAL)) {
            if (left < ONE) {
                AT_LEVEL(FOR_REAL(follow_few))(links, offset, taken = left < 4 ? left : 4);
            } else if (left == MOST || left >= MOST + ONE) {
                AT_LEVEL(FOR_REAL(follow_most))(links, offset, taken = MOST);
            } else {  // all that is left, or else leave a whole vector
                taken = left <= FOUR ? left : left < FOUR + ONE ? left - ONE : FOUR;
                AT_LEVEL(FOR_REAL(follow_four))(links, offset, taken);
            }
        }
    }
}
