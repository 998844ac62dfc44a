/* Copies between pixels of 2 to 4 channels and a plane for each channel.
 * With the numbers fixed the compiler finds the shuffles, which beat the general loops only in wide vectors. */
#include "copy_tiles.h"

#define FETCH_AHEAD 2048 /* bytes of the source */

#define EACH_PIXEL(T)                                                                                   \
  _Pragma("omp simd") for (int64_t pixel = start; pixel < start + line; pixel++) {                      \
    typedef T __attribute__((aligned(1), may_alias)) Item;                                              \
    UNROLLED for (int at = 0; at < channels; at++) {                                                    \
      if (splits) ((Item *)(target + at * pitch))[pixel] = ((Item *)source)[pixel * channels + at];     \
      else ((Item *)target)[pixel * channels + at] = ((Item *)(source + at * pitch))[pixel];            \
    }                                                                                                   \
  }

/* `pitch` is the bytes between planes. The last line overlaps the one before it. */
INLINE void move_pixels(char *restrict target, const char *restrict source, int64_t pixels, int64_t pitch, int item,
                        int channels, int splits) {
  const int line = CACHE_LINE / item;
  for (int64_t next = 0; next < pixels; next += line) {
    int64_t start = next + line <= pixels ? next : pixels - line;
    UNROLLED for (int at = 0; at < channels; at++)
      __builtin_prefetch(source + FETCH_AHEAD +
                         (splits ? start * channels * item + at * CACHE_LINE : start * item + at * pitch));
    if (item == 1) EACH_PIXEL(uint8_t)
    else if (item == 2) EACH_PIXEL(uint16_t)
    else if (item == 4) EACH_PIXEL(uint32_t)
    else EACH_PIXEL(uint64_t)
  }
}

#define FOR_CHANNELS(item, channels, splits) \
  case (item * 8 + channels) * 2 + splits: move_pixels(to, from, columns, pitch, item, channels, splits); break;
#define FOR_ITEM(item, splits) FOR_CHANNELS(item, 2, splits) FOR_CHANNELS(item, 3, splits) FOR_CHANNELS(item, 4, splits)
#define FOR_WAY(splits) FOR_ITEM(1, splits) FOR_ITEM(2, splits) FOR_ITEM(4, splits) FOR_ITEM(8, splits)

INLINE void move_planes(const Tiling *tiling, char *target, const char *source, int64_t rows, int64_t columns) {
  if (columns * tiling->item < CACHE_LINE) return gather_tile(tiling, target, source, rows, columns);
  int splits = tiling->column.target == tiling->item;
  int64_t pitch = splits ? tiling->channel.target : tiling->channel.source;
  for (int64_t row = 0; row < rows; row++) {
    char *to = target + row * tiling->row.target;
    const char *from = source + row * tiling->row.source;
    switch ((tiling->item * 8 + tiling->channel.length) * 2 + splits) { FOR_WAY(0) FOR_WAY(1) }
  }
}

typedef void (*MoveTile)(const Tiling *, char *, const char *, int64_t, int64_t);

#ifdef __x86_64__
#define PLANES_TILE(name, instructions)                                                                    \
  __attribute__((target(instructions))) static void name(const Tiling *tiling, char *to, const char *from, \
                                                         int64_t rows, int64_t columns) {                  \
    move_planes(tiling, to, from, rows, columns);                                                          \
  }
PLANES_TILE(planes_with_avx2, "avx2")
PLANES_TILE(planes_with_avx512, "avx512bw")

static MoveTile planes_tile(void) {
  if (__builtin_cpu_supports("avx512bw")) return planes_with_avx512;
  return __builtin_cpu_supports("avx2") ? planes_with_avx2 : NULL;
}
#else
static MoveTile planes_tile(void) { return NULL; }
#endif
