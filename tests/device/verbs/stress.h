#pragma once

#include <stdint.h>

void stress_moving(uint64_t rounds, uint64_t seed);
