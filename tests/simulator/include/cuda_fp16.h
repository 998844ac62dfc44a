#pragma once
#include "small_float.h"

struct __half : simulator::Stored<unsigned short, 5, 10, true, false> { using Stored::Stored; };
SIMULATOR_16_BIT_FLOAT(__half, half)
using half = __half;
using half2 = __half2;
