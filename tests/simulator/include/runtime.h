// What a kernel compiled for the host shares with runtime.cpp. Like NVRTC, it uses no system header.
#pragma once

struct uint3 { unsigned x, y, z; };
struct dim3 { unsigned x, y, z; };

namespace simulator {

struct Position { uint3 thread, block; dim3 block_size, grid_size; };
struct Lanes { unsigned present; const unsigned long long* values; };
struct SmallFloat { int exponent_bits, mantissa_bits; bool has_infinity; };

#pragma GCC visibility push(default)
extern Position position;
extern unsigned char dynamic_shared[];

// Wait for the whole block, and count the threads that voted yes.
int barrier(bool vote);
// Wait for the lanes in `mask`, and see the value that each offered.
Lanes exchange(unsigned mask, unsigned long long value);
[[noreturn]] void fault(const char* format, ...);

// Rounds to nearest even. Overflow gives the largest finite value if `saturate`, else infinity or NaN.
unsigned encode(double value, SmallFloat format, bool saturate);
float decode(unsigned bits, SmallFloat format);
#pragma GCC visibility pop

}  // namespace simulator
