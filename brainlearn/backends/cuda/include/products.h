// output += matrix @ input for one trial, on `warps` warps.
#pragma once

namespace brainlearn {

constexpr int PANEL = 32;  // as in ir/operators/torch_forms.py

// A lane reads `width` neighbouring weights at once, so a warp covers `width` inputs of a panel.
// With a width of 1, each output sums its terms in input order.
template <int outputs, int inputs, int warps, int width>
INLINE void dense_product(int warp, real* output, const real* input, const real* panels) {
    struct alignas(sizeof(real) * width) Weights { real each[width]; };
    constexpr int ACROSS = PANEL / width, IN_FLIGHT = 16;
    const int own_input = lane() / ACROSS, own_output = lane() % ACROSS * width;
#pragma unroll 1
    for (int first = warp * PANEL; first < outputs; first += warps * PANEL) {
        const Weights* const panel = (const Weights*)in_global(panels + Long(first) * inputs) + lane();
        real sums[width] = {};
        const auto take = [&](int base) {
            const Weights weights = panel[base * ACROSS];
            for (int k = 0; k < width; ++k) sums[k] += weights.each[k] * input[base + own_input];
        };
#pragma unroll IN_FLIGHT
        for (int base = 0; base < inputs / width * width; base += width) take(base);
        if (own_input < inputs % width) take(inputs / width * width);
#pragma unroll
        for (int k = 0; k < width; ++k) sums[k] = warp_sum<ACROSS>(sums[k]);
#pragma unroll
        for (int k = 0; k < width; ++k)
            if (own_input == 0 && first + own_output + k < outputs) output[first + own_output + k] += sums[k];
    }
}

// Each row has `width` lanes. With a width of 1, it sums its terms in order.
template <int outputs, int inputs, int warps, int width>
INLINE void sparse_product(int warp, real* output, const real* input, const real* values, const int* starts, const int* columns) {
#pragma unroll 1
    for (int first = warp * WARP / width; first < outputs; first += warps * WARP / width) {
        const int row = first + lane() / width;
        real sum = 0;
        if (row < outputs) {
            const int end = __ldg(starts + row + 1);
#pragma unroll 4
            for (int k = __ldg(starts + row) + lane() % width; k < end; k += width) sum += input[__ldg(columns + k)] * __ldg(values + k);
        }
        sum = warp_sum<1, width / 2>(sum);
        if (row < outputs && lane() % width == 0) output[row] += sum;
    }
}

}  // namespace brainlearn
