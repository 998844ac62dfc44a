/* From 64-bit numbers to 32-bit ones of the same kind, which is what most conversions with dtype= ask for. */
#include <stdint.h>
#include <string.h>

#define AHEAD 512 /* elements; the processor's own prefetching stops at each page */
#define LINE 16   /* elements in a cache line of the target, which starts on one */
#define EACH_IN_LINE _Pragma("omp simd") for (int at = 0; at < LINE; at++)

#ifdef __x86_64__
#include <emmintrin.h>
/* A line that is streamed is not read first. */
#define stream_line(target, line) \
  for (int part = 0; part < 4; part++) _mm_stream_si128((__m128i *)(target) + part, ((__m128i *)line)[part])
#define end_streaming _mm_sfence
#else
#define stream_line(target, line) memcpy(target, line, sizeof line)
#define end_streaming()
#endif

#define BY_LINES(Wide, Narrow, look)                       \
  const Wide *restrict source = from;                      \
  Narrow *restrict target = to;                            \
  int64_t start = 0;                                       \
  for (; start + LINE <= count; start += LINE) {           \
    _Alignas(64) Narrow line[LINE];                        \
    __builtin_prefetch(source + start + AHEAD);            \
    __builtin_prefetch(source + start + AHEAD + LINE / 2); \
    look;                                                  \
    EACH_IN_LINE line[at] = source[start + at];            \
    if (streams) stream_line(target + start, line);        \
    else EACH_IN_LINE target[start + at] = line[at];       \
  }                                                        \
  if (streams) end_streaming();                            \
  for (int64_t at = start; at < count; at++) target[at] = source[at]

/* Returns whether all the values fit. Adding `bias` brings the integers that do to between 0 and 2**32. */
#define NARROWER(name, attributes, LANES)                                                            \
  attributes static int name(const void *from, void *to, int64_t count, int streams, uint8_t code) { \
    if (code == kDLFloat) {                                                                          \
      BY_LINES(double, float, );                                                                     \
      return 1;                                                                                      \
    }                                                                                                \
    typedef uint64_t Vector __attribute__((vector_size(8 * LANES), aligned(8), may_alias));          \
    uint64_t bias = (uint64_t)(code == kDLInt) << 31, bits = 0;                                      \
    Vector seen = {0};                                                                               \
    BY_LINES(uint64_t, uint32_t,                                                                     \
             for (int at = 0; at < LINE; at += LANES) seen |= *(Vector *)(source + start + at) + bias); \
    for (int lane = 0; lane < LANES; lane++) bits |= seen[lane];                                     \
    for (; start < count; start++) bits |= source[start] + bias;                                     \
    return !(bits >> 32);                                                                            \
  }

NARROWER(narrow_anywhere, , 2)
#ifdef __x86_64__
NARROWER(narrow_with_avx2, __attribute__((target("avx2"))), 4)
NARROWER(narrow_with_avx512, __attribute__((target("avx512f"))), 8)
#define narrow                                            \
  (__builtin_cpu_supports("avx512f") ? narrow_with_avx512 \
   : __builtin_cpu_supports("avx2")  ? narrow_with_avx2   \
                                     : narrow_anywhere)
#else
#define narrow narrow_anywhere
#endif
