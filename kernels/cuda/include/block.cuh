// Combining one value per thread over a block, always in the same order. Every thread must make the call, and
// every thread gets the answer.

template <class State> INLINE State shuffle_xor(const State& state, int mask) {
    uint32 words[(sizeof(State) + 3) / 4] = {};
    memcpy(words, &state, sizeof(State));
#pragma unroll
    for (uint32& word : words) word = __shfl_xor_sync(0xffffffffu, word, mask);
    State other;
    memcpy(&other, words, sizeof(State));
    return other;
}

// Over each group of `lanes` threads in a warp, a power of two or at least 32.
template <class State, class Combine>
INLINE State combine_in_warp(State state, uint32 lanes, Combine combine) {
#pragma unroll
    for (int mask = 16; mask; mask /= 2) {
        if (mask < lanes) state = combine(state, shuffle_xor(state, mask));
    }
    return state;
}

// Over threadIdx.x. blockDim.x is a power of two or a multiple of 32, and the block is whole warps.
// Call it once per kernel for each Combine: nothing guards its shared memory against a second use.
template <class State, class Combine>
INLINE State combine_over_x(State state, State identity, Combine combine) {
    state = combine_in_warp(state, blockDim.x, combine);
    if (blockDim.x <= 32) return state;
    __shared__ State of_warp[kThreads / 32];
    const uint32 warps = blockDim.x / 32, first = threadIdx.y * warps, lane = threadIdx.x % 32;
    if (lane == 0) of_warp[first + threadIdx.x / 32] = state;
    __syncthreads();
    return combine_in_warp(lane < warps ? of_warp[first + lane] : identity, 32, combine);
}

// Over threadIdx.y, for a block of any shape.
template <class State, class Combine> INLINE State combine_over_y(State state, Combine combine) {
    if (blockDim.y == 1) return state;
    __shared__ State of_thread[kThreads];
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    of_thread[thread] = state;
    __syncthreads();
    for (int left = blockDim.y; left > 1; left = (left + 1) / 2) {
        if (threadIdx.y < left / 2) {
            of_thread[thread] = state = combine(state, of_thread[thread + (left + 1) / 2 * blockDim.x]);
        }
        __syncthreads();
    }
    state = of_thread[threadIdx.x];
    __syncthreads();
    return state;
}
