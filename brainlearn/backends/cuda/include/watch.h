// Ring the alarm if any value of some arrays is NaN, or is beyond `real`.
#pragma once
#include "alarm.h"

namespace brainlearn {

constexpr int MOST_WATCHED = 32;  // as in checks.py
struct Watch {
    Alarm alarm;
    struct { Long address, count, is_double; } arrays[MOST_WATCHED];
};

}  // namespace brainlearn

extern "C" __global__ void run(const __grid_constant__ brainlearn::Watch job) {
    using namespace brainlearn;
    bool finite = true;
    for (const auto& array : job.arrays)
        for (Long k = thread_in_grid(); k < array.count; k += threads_in_grid()) {
            const real value = array.is_double ? real(((const double*)array.address)[k]) : ((const float*)array.address)[k];
            finite &= value - value == 0;
        }
    if (!finite) job.alarm.ring(NOT_FINITE);
}
