#pragma once
#include "cuda_fp16.h"

struct __nv_bfloat16 : simulator::Stored<unsigned short, 8, 7, true, false> { using Stored::Stored; };
SIMULATOR_16_BIT_FLOAT(__nv_bfloat16, bfloat16)
using nv_bfloat16 = __nv_bfloat16;
