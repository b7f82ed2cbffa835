// The three products of a convolution. lowering/arranging.py explains phases and windows.
// Neurons lie in planes, one for each channel. The products work on images, whose channels are innermost.
#pragma once
#include "memory.h"

namespace brainlearn {

constexpr int CHANNELS_PER_PANEL = 16;  // as in lowering/arranging.py

// Of two rows, the first or the second once they have traded the blocks off their diagonal.
template <int block, int second, int... lane> INLINE Vec<real> traded(Vec<real> a, Vec<real> b) {
    if constexpr (sizeof...(lane) < LANES) {
        return traded<block, second, lane..., sizeof...(lane)>(a, b);
    } else {
#ifdef __clang__
        a.part[0] = __builtin_shufflevector(a.part[0], b.part[0], ((lane & block ? LANES + lane - block : lane) + second * block)...);
#else
        typedef typename Native<IntLike<real>, LANES>::type Order;
        a.part[0] = __builtin_shuffle(a.part[0], b.part[0], Order{((lane & block ? LANES + lane - block : lane) + second * block)...});
#endif
        return a;
    }
}

template <int block = 1> INLINE void transpose(Vec<real> (&rows)[LANES]) {
    _Pragma("GCC unroll 16") for (int k = 0; k < LANES; ++k) {
        if (k & block) continue;
        const Vec<real> a = rows[k], b = rows[k + block];
        rows[k] = traded<block, 0>(a, b), rows[k + block] = traded<block, 1>(a, b);
    }
    if constexpr (2 * block < LANES) transpose<2 * block>(rows);
}

enum Move { TO_IMAGE, TO_PLANES, ADD_TO_PLANES };

// An image has `depth` values to a pixel, and `row_length` pixels to a row.
template <Move move, int channels, int height, int width, int depth, int row_length>
SEPARATE void rearrange(real* planes, real* image) {
    constexpr int pixels = height * width;
    for (int channel = 0; channel < channels; channel += LANES) {
        const int used = lanes_from<channels>(channel), held = lanes_from<depth>(channel);
        for (int first = 0; first < pixels; first += LANES) {
            const int count = lanes_from<pixels>(first);
            const auto pixel = [&](int k) {
                const unsigned from = first + (width % LANES ? k : 0);
                return image + (from / width * row_length + from % width + (width % LANES ? 0 : k)) * depth + channel;
            };
            real* const plane = planes + channel * pixels + first;
            Vec<real> rows[LANES];
            _Pragma("GCC unroll 16") for (int k = 0; k < LANES; ++k) {
                if (move == TO_IMAGE) rows[k] = k < used ? load(plane, k * pixels, count) : splat(real(0));
                else rows[k] = k < count ? load(pixel(k), 0, held) : splat(real(0));
            }
            transpose(rows);
            _Pragma("GCC unroll 16") for (int k = 0; k < LANES; ++k) {
                if (move == TO_IMAGE && k < count) store(pixel(k), 0, rows[k], held);
                if (move == TO_PLANES && k < used) store(plane, k * pixels, rows[k], count);
                if (move == ADD_TO_PLANES && k < used) add(plane, k * pixels, rows[k], count);
            }
        }
    }
}

template <int SOURCES, int TARGETS, int REACH, int STRIDE, int PADDING, int TAPS, int PADDED> struct Windows {
    static constexpr int sources = SOURCES, targets = TARGETS, stride = STRIDE, taps = TAPS, padded = PADDED;
    static INLINE unsigned phase(unsigned source) { return (source + PADDING) % STRIDE; }
    static INLINE unsigned start(unsigned source) { return (source + PADDING) / STRIDE; }
    // The window of a late phase begins with a tap of zeros.
    static constexpr bool ragged = REACH % STRIDE;
    static INLINE int first_tap(int phase) { return ragged && phase >= REACH % STRIDE; }
};

template <int channels, int filters, int depth, class Y, class X> struct Convolution {
    static constexpr int pixels = Y::sources * X::sources, sources = channels * pixels;
    static constexpr int run = X::taps * depth, window = Y::taps * run, row = X::padded * depth;
    static constexpr int phases = Y::stride * X::stride;

    template <Move move> static INLINE void move_targets(const real* planes, real* image) {
        real* const inside = image + (Y::taps - 1) * row + (X::taps - 1) * depth;
        rearrange<move, filters, Y::targets, X::targets, depth, X::padded>((real*)planes, inside);
    }

    // A source, and where its window starts in the kernel and in the targets' image.
    struct Source { unsigned number, weights, targets; };

    // A window without its first row, or first column, if that holds only zeros.
    template <int first_row, int first_column> struct Window {
        const Source source;
        template <class Pair> INLINE void each_vector(const real* kernel, const real* image, Pair pair) const {
            real* const weights = (real*)kernel + source.weights + first_column * depth;
            real* const targets = (real*)image + source.targets + first_column * depth;
            constexpr int length = run - first_column * depth;
            _Pragma("GCC unroll 3") for (int tap = first_row; tap < Y::taps; ++tap)
                _Pragma("GCC unroll 8") for (int k = 0; k < length; k += LANES)
                    pair(weights + tap * run + k, targets + tap * row + k, lanes_from<length>(k));
        }
    };

    // Sorts a batch of sources by the shape of their windows, on which a branch for each would be mispredicted.
    template <class Visit> static INLINE void each_window(Events& events, int first, Visit visit) {
        constexpr bool in_order = sizeof(real) == 8 && !BACKWARD;  // as Brian2 adds
        constexpr int rows = Y::ragged && !in_order, columns = X::ragged && !in_order, BATCH = 128;
        for (bool more = true; more;) {
            Source lists[2][2][BATCH];
            int counts[2][2] = {};
            for (int k = 0; k < BATCH && more; ++k, more = events.next(first)) {
                const unsigned number = first, channel = number / pixels, y = number % pixels / X::sources, x = number % X::sources;
                const int short_y = rows && Y::first_tap(Y::phase(y)), short_x = columns && X::first_tap(X::phase(x));
                const unsigned phase = (channel * Y::stride + Y::phase(y)) * X::stride + X::phase(x);
                lists[short_y][short_x][counts[short_y][short_x]++] = {number, phase * window, Y::start(y) * row + X::start(x) * depth};
            }
            for (int k = 0; k < counts[0][0]; ++k) visit(Window<0, 0>{lists[0][0][k]});
            if constexpr (columns) for (int k = 0; k < counts[0][1]; ++k) visit(Window<0, 1>{lists[0][1][k]});
            if constexpr (rows) for (int k = 0; k < counts[1][0]; ++k) visit(Window<1, 0>{lists[1][0][k]});
            if constexpr (rows && columns) for (int k = 0; k < counts[1][1]; ++k) visit(Window<1, 1>{lists[1][1][k]});
        }
    }

    static SEPARATE void to_targets(real* planes, const Flags* flags, int offset, const real* kernel, real* image) {
        Events events(flags, offset, 0, sources);
        int first;
        if (!events.next(first)) return;
        move_targets<TO_IMAGE>(planes, image);
        each_window(events, first, [&](auto own) {
            own.each_vector(kernel, image, [](real* weights, real* targets, int lanes) { add(targets, 0, load(weights, 0, lanes), lanes); });
        });
        move_targets<TO_PLANES>(planes, image);
    }

    static SEPARATE void to_kernel(real* total, const real* gradient, const Flags* flags, int offset, real* image) {
        Events events(flags, offset, 0, sources);
        int first;
        if (!events.next(first)) return;
        move_targets<TO_IMAGE>(gradient, image);
        each_window(events, first, [&](auto own) {
            own.each_vector(total, image, [](real* weights, real* targets, int lanes) { add(weights, 0, load(targets, 0, lanes), lanes); });
        });
    }

    // With `flags`, only the gradient of those sources matters. Of many, it is quicker to find all.
    static INLINE void to_sources(real* planes, const real* gradient, const Flags* flags, int offset, const real* kernel, const real* panels, real* image) {
        move_targets<TO_IMAGE>(gradient, image);
        if (!flags || !are_few(flags, offset)) return to_all_sources(planes, panels, image);
        Events events(flags, offset, 0, sources);
        int first;
        if (!events.next(first)) return;
        each_window(events, first, [&](auto own) {
            Sum<real, 4> sum;
            own.each_vector(kernel, image, [&](real* weights, real* targets, int lanes) { sum.add(load(weights, 0, lanes) * load(targets, 0, lanes)); });
            planes[own.source.number] += sum.total();
        });
    }

    // A block of sums is `vectors` of channels at `places` pixels, and fills the registers.
    static constexpr int vectors = channels > LANES && 2 * LANES <= CHANNELS_PER_PANEL ? 2 : 1, places = vectors == 2 ? 6 : 8;
    static constexpr int blocks = (channels + vectors * LANES - 1) / (vectors * LANES);
    static constexpr int source_depth = (channels + CHANNELS_PER_PANEL - 1) / CHANNELS_PER_PANEL * CHANNELS_PER_PANEL;

    static INLINE bool are_few(const Flags* flags, int offset) {
        Long count = 0;
        for (int word = offset / 64; word < (offset + sources) / 64; ++word) count += __builtin_popcountll(flags[word].bits);
        const Long cycles_for_one = 24 + window / LANES, cycles_for_all = Long(pixels) * blocks * vectors * window / 2;
        return count * cycles_for_one < cycles_for_all;
    }

    static INLINE void to_all_sources(real* planes, const real* panels, real* image) {
        real* const found = image + Y::padded * row;
        for (int channel = 0; channel < channels; channel += vectors * LANES) {
            const real* panel = panels + channel / CHANNELS_PER_PANEL * phases * window * CHANNELS_PER_PANEL + channel % CHANNELS_PER_PANEL;
            for (int y = 0; y < Y::stride && y < Y::sources; ++y)
                for (int x = 0; x < X::stride && x < X::sources; ++x) to_phase(found + channel, panel, image, y, x);
        }
        rearrange<ADD_TO_PLANES, channels, 1, pixels, source_depth, pixels>(planes, found);
    }

    // For the pixels that have the phase of (first_y, first_x).
    static SEPARATE void to_phase(real* found, const real* panel, const real* image, int first_y, int first_x) {
        const int phase_y = Y::phase(first_y), phase_x = X::phase(first_x), first = X::first_tap(phase_x) * depth;
        panel += (phase_y * X::stride + phase_x) * window * CHANNELS_PER_PANEL;
        for (int y = first_y, x = first_x; y < Y::sources;) {
            const real* windows[places];
            int pixel[places];
            _Pragma("GCC unroll 8") for (int k = 0; k < places; ++k) {
                const int own_y = y < Y::sources ? y : first_y;  // past the end, some are found twice
                windows[k] = image + Y::start(own_y) * row + X::start(x) * depth, pixel[k] = own_y * X::sources + x;
                if ((x += X::stride) >= X::sources) x = first_x, y += Y::stride;
            }
            Vec<real> sums[places * vectors];
            _Pragma("GCC unroll 16") for (int k = 0; k < places * vectors; ++k) sums[k] = splat(real(0));
            for (Long tap = Y::first_tap(phase_y); tap < Y::taps; ++tap) {
                const real* weights = panel + (tap * run + first) * CHANNELS_PER_PANEL;
                for (Long at = tap * row + first; at < tap * row + run; ++at, weights += CHANNELS_PER_PANEL)
                    _Pragma("GCC unroll 16") for (int k = 0; k < places * vectors; ++k)
                        sums[k] = sums[k] + load(weights, k % vectors * LANES, LANES) * splat(windows[k / vectors][at]);
            }
            _Pragma("GCC unroll 16") for (int k = 0; k < places * vectors; ++k)
                store(found, pixel[k / vectors] * source_depth + k % vectors * LANES, sums[k], LANES);
        }
    }
};

}  // namespace brainlearn
