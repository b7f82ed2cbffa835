// How a kernel reports a fault, for the host to read once, at the end of a call.
#pragma once
#include "warp.h"

namespace brainlearn {

typedef long long Long;

// Keep in step with checks.py. The word only rises, so that no call has to clear it.
constexpr unsigned NOT_FINITE = 1, NOT_A_SPIKE = 2, OUTSIDE = 3;
struct Alarm {
    Long word, ticket;
    INLINE void ring(unsigned fault) const { atomicMax((unsigned long long*)word, (unsigned long long)(ticket + fault)); }
};

}  // namespace brainlearn
