// The elementwise kernel. Each thread takes kUnroll packs of kWidth elements, in the result's memory order.

INLINE Place<kWidth> place_of(const Axes<kRank>& axes, Count pack) {
    if constexpr (kPacksSpanRows) {
        Place<kWidth> place;
#pragma unroll
        for (int lane = 0; lane < kWidth; ++lane) place.lanes[lane] = axes.locate(pack * kWidth + lane);
        return place;
    } else {
        return place_along<kWidth>(axes.locate(pack * kWidth), axes.strides[0]);
    }
}

extern "C" __global__ void __launch_bounds__(kThreads) dlbridge_map(PARAMETERS Axes<kRank> axes) {
    const Operands operands{ARGUMENTS};
    const Count packs = axes.size / kWidth, first = Count(blockIdx.x) * (kThreads * kUnroll) + threadIdx.x;

    // The grid covers all packs, so there is only one round.
    for_each_pack<kUnroll>(
        first, kThreads, packs, packs,
        [&](Count pack) { return load_inputs(operands, place_of(axes, pack)); },
        [&](Count pack, const Inputs<kWidth>& inputs) { evaluate(operands, inputs, place_of(axes, pack)); });

    if (kWidth > 1 && first < axes.size % kWidth) {
        const Place<1> tail{{axes.locate(packs * kWidth + first)}};
        evaluate(operands, load_inputs(operands, tail), tail);
    }
}
