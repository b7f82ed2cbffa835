// output += matrix @ input for a tile of trials, which lie `stride` values apart.
// The matrix is read once for several trials, and each output sums its terms in input order.
#pragma once
#include "convolutions.h"
#include "memory.h"

extern "C" void* aligned_alloc(__SIZE_TYPE__, __SIZE_TYPE__);
extern "C" void free(void*);

namespace brainlearn {

constexpr int PANEL = 32;  // as in ir/operators/torch_forms.py
constexpr int MOST_TRIALS = REGISTER_BYTES == 64 ? 8 : 4;  // whose sums fit in registers

// Two vectors of outputs, or one, for `trials` trials.
template <int trials, int vectors, int inputs, Long stride>
INLINE void panel_block(real* output, int outputs, const real* input, const real* panel) {
    Vec<real> sums[trials][vectors];
    _Pragma("GCC unroll 16") for (int k = 0; k < trials * vectors; ++k) sums[k / vectors][k % vectors] = splat(real(0));
    for (int column = 0; column < inputs; ++column, panel += PANEL) {
        _Pragma("GCC unroll 16") for (int k = 0; k < trials * vectors; ++k) {
            Vec<real>& sum = sums[k / vectors][k % vectors];
            sum = sum + load(panel, k % vectors * LANES, LANES) * splat(input[k / vectors * stride + column]);
        }
    }
    _Pragma("GCC unroll 16") for (int k = 0; k < trials * vectors; ++k) {
        const int first = k % vectors * LANES;
        add(output + k / vectors * stride, first, sums[k / vectors][k % vectors], outputs - first < LANES ? outputs - first : LANES);
    }
}

template <int most, int vectors, int inputs, Long stride>
SEPARATE void panel_trials(int trials, real* output, int outputs, const real* input, const real* panel) {
    for (; trials >= most; trials -= most, output += most * stride, input += most * stride)
        panel_block<most, vectors, inputs, stride>(output, outputs, input, panel);
    if constexpr (most > 1)
        if (trials) panel_trials<most / 2, vectors, inputs, stride>(trials, output, outputs, input, panel);
}

template <int outputs, int inputs, Long stride>
INLINE void dense_product(int trials, real* output, const real* input, const real* panels) {
    for (int first = 0; first < outputs; first += 2 * LANES) {
        const real* panel = panels + Long(first / PANEL) * PANEL * inputs + first % PANEL;
        constexpr bool ends_in_one_vector = (outputs - 1) % (2 * LANES) < LANES;
        if (ends_in_one_vector && outputs - first <= LANES)
            panel_trials<MOST_TRIALS, 1, inputs, stride>(trials, output + first, outputs - first, input, panel);
        else
            panel_trials<MOST_TRIALS, 2, inputs, stride>(trials, output + first, outputs - first, input, panel);
    }
}

// The lanes are trials here, since the columns of a sparse row are scattered.
template <int outputs, int inputs, Long stride>
SEPARATE void sparse_product(int trials, real* output, const real* input, const real* values, const int* starts, const int* columns) {
    auto* across = trials > 1 ? (Vec<real>*)aligned_alloc(sizeof(Vec<real>), inputs * sizeof(Vec<real>)) : nullptr;
    for (int first = 0; first < trials; first += across ? LANES : 1) {
        const int lanes = trials - first < LANES ? trials - first : LANES;
        for (int column = 0; across && column < inputs; ++column)
            across[column] = by_lane<real>([&](int lane) { return input[(first + lane) * stride + column]; }, lanes);
        for (int row = 0; row < outputs; ++row) {
            if (starts[row] == starts[row + 1]) continue;
            if (across) {
                Vec<real> sum = splat(real(0));
                for (int k = starts[row]; k < starts[row + 1]; ++k) sum = sum + across[columns[k]] * splat(values[k]);
                for (int lane = 0; lane < lanes; ++lane) output[(first + lane) * stride + row] += sum[lane];
            } else {
                real sum = 0;
                for (int k = starts[row]; k < starts[row + 1]; ++k) sum += input[first * stride + columns[k]] * values[k];
                output[first * stride + row] += sum;
            }
        }
    }
    free(across);
}

}  // namespace brainlearn
