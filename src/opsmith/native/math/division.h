// Every kind of division, on a CPU.
#pragma once
#include "truncating.h"
// This must come last.
#include "flooring.h"
